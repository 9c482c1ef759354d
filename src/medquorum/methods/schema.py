"""Sites agree on one schema, and each encodes its own rows by it."""

from dataclasses import dataclass, field

import msgspec
import numpy as np
from numpy.typing import NDArray

from medquorum.collective.sites import Sites
from medquorum.data.options import DataOptions, Outcome
from medquorum.data.schema import Schema
from medquorum.data.splits import TEST, TRAIN, VAL
from medquorum.data.tables import Table
from medquorum.models.rows import Rows


class Totals(msgspec.Struct, frozen=True):
    """Pooled over the sites. A count is None where it would single out fewer than `min_cell` patients."""

    rows: int
    patients: int
    split_rows: tuple[int, int, int]
    """Training, validation and test."""
    split_patients: tuple[int, int, int]
    outcome_counts: list[int] = []
    """Rows in each class, or without and with the event."""
    outcome_mean: float = 0.0
    outcome_scale: float = 1.0


@dataclass(frozen=True)
class Prepared:
    schema: Schema
    rows: Rows
    """All of this site's usable rows, ordered by `split`."""
    split: NDArray[np.int8]
    train_terms: NDArray[np.bool_]
    """The terms that a fit on training rows may use when one on all rows is opened too."""
    clustered: bool
    totals: Totals
    notes: list[str] = field(default_factory=list)

    @property
    def train(self) -> Rows:
        return self._side(TRAIN)

    @property
    def val(self) -> Rows:
        return self._side(VAL)

    @property
    def test(self) -> Rows:
        return self._side(TEST)

    def _side(self, side: int) -> Rows:
        """A view, not a copy, where the side's rows lie together."""
        rows = np.flatnonzero(self.split == side)
        together = len(rows) and rows[-1] - rows[0] == len(rows) - 1
        return self.rows.take(slice(rows[0], rows[-1] + 1) if together else rows)


async def prepare(sites: Sites, table: Table, options: DataOptions, outcome: Outcome, seed: int) -> Prepared:
    raise NotImplementedError
