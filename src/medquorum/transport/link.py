"""What one site needs from a transport, for one ledger."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

MAX_MESSAGE = 6 * 2**20
"""The largest message, on the log or beside it, that a transport must carry."""


class Link(Protocol):
    """Any message may be lost, repeated or forged, and sites may be shown different logs.

    So no method raises when the network fails: the replica resends whatever is not final.
    """

    def append(self, epoch: int, message: bytes) -> None:
        """Queue a message for the end of the epoch's log. One site's messages keep their order."""

    def log(self, epoch: int, after: int) -> AsyncIterator[tuple[int, bytes]]:
        """The epoch's messages with their rising positions, from beyond `after` (0 for all), for ever."""

    async def drop_log(self, epoch: int) -> None:
        """Free the log of an epoch that has ended."""

    def send(self, message: bytes, to: str | None = None) -> None:
        """Queue a message beside the log, for one site or for all the others."""

    def inbox(self) -> AsyncIterator[bytes]:
        """What the others sent beside the log, for ever."""

    async def fetch(self, address: str, size: int, holders: Sequence[str]) -> bool:
        """Try each holder once for a blob of at most `size` bytes. True once it is in this site's `Blobs`."""
