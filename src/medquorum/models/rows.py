"""One site's rows as numbers."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Rows:
    """Any of a site's splits may be empty."""

    x: Floats
    """A row per record and a column per term, without an intercept. Measurements are standardised."""
    y: Floats
    """The class's index, the value, the count, or 1 for an event."""
    patient: NDArray[np.int64]
    """Equal for the rows of one patient. Meaningless outside this site."""
    time: Floats | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def patients(self) -> int:
        return len(np.unique(self.patient))

    def take(self, which: NDArray[np.bool_] | NDArray[np.int64] | slice) -> Self:
        time = None if self.time is None else self.time[which]
        return type(self)(self.x[which], self.y[which], self.patient[which], time)
