"""A site's images: a table with a row for each input, so that labels, patients and splits work as ever."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import msgspec
from blake3 import blake3

from medquorum.data.cells import Ints
from medquorum.data.images.scan import Scan
from medquorum.data.tables import Table, quoted


@dataclass(frozen=True, eq=False, repr=False)
class Images(Table):
    scans: tuple[Scan, ...] = ()
    """One for each row."""
    passed_over: tuple[str, ...] = ()
    """Files among the images that are plainly none, such as notes."""
    cache: Path | None = None
    """The site's folder for decoded pixels. Without one they last only as long as they are in use."""

    def __repr__(self) -> str:
        return f"<Images {self.name}: {len(self)} inputs>"

    def digest(self) -> bytes:
        hasher = blake3(super().digest())
        for scan in self.scans:
            hasher.update(msgspec.msgpack.encode([scan.content, scan.mask and scan.mask.content]))
        return hasher.digest()

    def place(self, row: int) -> str:
        """Folders and arrays have no lines to point to."""
        return quoted(self.scans[row].name, 300) if self.unit == "image" else super().place(row)

    def take(self, rows: Ints) -> Self:
        return replace(super().take(rows), scans=tuple(self.scans[row] for row in rows.tolist()))


def cached_in(table: Table, folder: Path) -> Table:
    """Whoever names the folder removes it."""
    return replace(table, cache=folder) if isinstance(table, Images) else table
