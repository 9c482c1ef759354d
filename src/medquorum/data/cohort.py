"""The rows of one site that a study uses."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from medquorum.data import labels
from medquorum.data.cells import Cells, Ints, Mask
from medquorum.data.offers import Levels, common_levels
from medquorum.data.options import DataOptions, Outcome, fold
from medquorum.data.splits import patients_of
from medquorum.data.tables import Table
from medquorum.errors import InputError


@dataclass(frozen=True)
class Cohort:
    table: Table
    options: DataOptions
    patient: Ints
    lost: tuple[tuple[int, int], ...]
    """The rows left out, and their patients: for want of a label, then for want of a feature."""

    @classmethod
    def labelled(cls, table: Table, options: DataOptions, outcome: Outcome) -> Self:
        table = table.as_studied(options.rename, options.missing_codes, options.decimal)
        keep = labels.labelled(table, options, outcome)
        if not keep.any():  # It would count towards the sites that a masked sum needs, and hide nobody.
            needed = " and ".join(f'"{name}"' for name in (options.label, options.time) if name)
            raise InputError(
                f"{table.name} has no row with a value of {needed}.\n"
                "Fill it in, or run the study without this site."
            )
        return cls._of(table, keep, options, ())

    def with_features(self, names: list[str]) -> Self:
        """A feature that the site lacks becomes a blank column. `missing = "drop"` keeps complete cases."""
        table = self.table.with_blank([name for name in names if fold(name) not in self.table.columns])
        keep = np.ones(len(table), dtype=bool)
        if self.options.missing == "drop":
            for name in names:
                keep &= table.columns[fold(name)].present
        return self._of(table, keep, self.options, self.lost)

    @classmethod
    def _of(cls, table: Table, keep: Mask, options: DataOptions, lost: tuple[tuple[int, int], ...]) -> Self:
        rows = patients = int((~keep).sum())
        if (name := options.patient or table.implied.get("patient")) is not None and rows:
            patients = len(np.unique(table.columns[fold(name)].ranks()[~keep]))
        table = table.where(keep)
        return cls(table, options, patients_of(table, options), (*lost, (rows, patients)))

    def cells(self, name: str) -> Cells:
        return self.table.columns[fold(name)]

    def levels(self, name: str) -> Levels:
        return common_levels(self.cells(name), self.patient, self.options.min_cell)
