"""Loaded by every measured process: keeps Python sockets on 127.0.0.1.

Wildcard binds are narrowed to 127.0.0.1; dialling anything else raises.
"""

import socket

_INET = (socket.AF_INET, socket.AF_INET6)
_LOCAL = ("127.0.0.1", "localhost")


def _narrow(name, accepted):
    original = getattr(socket.socket, name)

    def method(self, address):
        if self.family in _INET:
            if self.family != socket.AF_INET or address[0] not in accepted:
                raise OSError(f"{name} to {address[0]} refused: 127.0.0.1 only")
            address = ("127.0.0.1", address[1])
        return original(self, address)

    setattr(socket.socket, name, method)


_narrow("bind", (*_LOCAL, "", "0", "0.0.0.0"))
_narrow("connect", _LOCAL)
_narrow("connect_ex", _LOCAL)
