"""The study file's `[data]` table."""

import re
from collections import Counter
from typing import Annotated, Literal

import msgspec

from medquorum.errors import InputError

Outcome = Literal["classes", "value", "count", "event"]
Value = bool | int | float | str
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
MAX_FOLDS = 100


def fold(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return " ".join(re.sub(r"(?<=[^\W_])_(?=[^\W_])", " ", name.lower()).split())


class DataOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    label: str
    kind: Literal["table"] = "table"
    positive: list[Value] | Value | None = None
    classes: list[Value] | None = None
    """The label's values, for a study in which no one site has enough patients to name them all."""
    features: list[str] | None = None
    exclude: list[str] = []
    categorical: list[str] = []
    time: str | None = None
    patient: str | None = None
    split: str | None = None
    test_fraction: Fraction = 0.25
    fold: tuple[int, int] | None = None
    """[k, K] holds out the k-th of K folds of each site's patients, in place of any other test split."""
    val_fraction: Fraction = 0.0
    missing: Literal["impute", "drop"] = "impute"
    missing_codes: dict[str, list[Value]] = {}
    rename: dict[str, str] = {}
    """From a file's name for a column to the study's."""
    reference: dict[str, Value] = {}
    decimal: Literal[".", ","] | None = None
    """Settles 1.234 and 1,234 in a file that does not."""
    max_levels: Annotated[int, msgspec.Meta(ge=2)] = 50
    min_cell: Annotated[int, msgspec.Meta(ge=1)] = 5

    def __post_init__(self) -> None:
        if self.test_fraction + self.val_fraction >= 1:
            raise InputError("data.test_fraction and data.val_fraction leave no rows to train on. Lower one.")
        if self.fold and not (1 <= self.fold[0] <= self.fold[1] and 2 <= self.fold[1] <= MAX_FOLDS):
            raise InputError(f"data.fold is [k, K]: the k-th of K folds, with K from 2 to {MAX_FOLDS}.")
        if self.positive == [] or self.features == []:
            raise InputError("data.positive and data.features cannot be empty lists. Fill or remove them.")
        named = [*self.roles.values(), *(self.features or []), *self.exclude]
        for name, times in Counter(map(fold, named)).items():
            if times > 1:
                raise InputError(
                    f'The column "{name}" is named twice among data.label, time, patient, split, features '
                    "and exclude. A column has one role: name it once."
                )

    @property
    def roles(self) -> dict[str, str]:
        """The column for each role that the study fills."""
        roles = {"label": self.label, "time": self.time, "patient": self.patient, "split": self.split}
        return {role: name for role, name in roles.items() if name is not None}

    def asks_for(self, column: str) -> bool:
        """Whether the study names the column as a feature, which overrules how it looks."""
        return fold(column) in map(fold, self.features or self.categorical)

    @property
    def cases(self) -> list[Value]:
        if self.positive is None:
            return []
        return self.positive if isinstance(self.positive, list) else [self.positive]

    @property
    def mentioned(self) -> dict[str, list[str]]:
        """The columns that each option other than a role names."""
        return {
            "missing_codes": list(self.missing_codes),
            "reference": list(self.reference),
            "exclude": self.exclude,
            "categorical": self.categorical,
            "features": self.features or [],
        }
