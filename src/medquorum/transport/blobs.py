"""Content-addressed files. What goes in is masked or sealed already."""

import os
import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from blake3 import blake3

ADDRESS = re.compile(r"[0-9a-f]{64}")


class Incoming:
    """A blob being written, piece by piece."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hash = file, blake3()

    def write(self, piece: bytes | memoryview) -> None:
        self._hash.update(piece)
        self._file.write(piece)

    @property
    def address(self) -> str:
        return self._hash.hexdigest()


class Blobs:
    def __init__(self, folder: Path, *, durable: bool = True) -> None:
        """With `durable`, `put` returns only when the blob would survive a power cut."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._durable = folder, durable

    def path(self, address: str) -> Path:
        if not ADDRESS.fullmatch(address):
            raise ValueError("not a blob address")
        return self.folder / address

    def __contains__(self, address: str) -> bool:
        return bool(ADDRESS.fullmatch(address)) and self.path(address).is_file()

    @contextmanager
    def receive(self, expected: str | None = None, *, sync: bool = False) -> Iterator[Incoming]:
        """Write a blob. It appears whole or not at all, and only if its address is the expected one."""
        partial = self.folder / f"{secrets.token_hex(8)}.part"
        try:
            with partial.open("wb") as file:
                incoming = Incoming(file)
                yield incoming
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            if expected in (None, incoming.address):
                partial.replace(self.path(incoming.address))
        finally:
            partial.unlink(missing_ok=True)

    def put(self, data: bytes | memoryview) -> str:
        with self.receive(sync=self._durable) as incoming:
            incoming.write(data)
        return incoming.address

    def get(self, address: str) -> memoryview | None:
        """The blob, or None if it is missing or damaged."""
        if address not in self:
            return None
        data = np.fromfile(self.path(address), np.uint8).data
        if blake3(data).hexdigest() != address:
            self.discard(address)
            return None
        return data

    def discard(self, address: str) -> None:
        self.path(address).unlink(missing_ok=True)

    def keep_only(self, addresses: Collection[str]) -> None:
        for path in self.folder.iterdir():
            if path.name not in addresses:
                path.unlink(missing_ok=True)
