"""One site's rows as numbers."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


class Samples(Protocol):
    """Pictures, frames, slices or whole volumes. They lie on disk, and are read a batch at a time."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample: channels, then depth for a volume, height and width."""

    @property
    def scan(self) -> NDArray[np.int64]:
        """Equal for the samples of one input, such as a video's frames."""

    def __len__(self) -> int: ...

    def take(self, which: NDArray[np.bool_] | NDArray[np.int64] | slice) -> Self: ...

    def batch(self, which: ArrayLike | slice) -> NDArray[np.float32]:
        """A new, standardised array, with `shape` after its first axis."""

    def masks(self, which: ArrayLike | slice) -> NDArray[np.int64] | None:
        """In a segmentation, each pixel's class. There is no axis for channels."""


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
    images: Samples | None = None
    """In a study of images, a sample for each row. `x` then has no columns."""

    def __len__(self) -> int:
        return len(self.y)

    @property
    def patients(self) -> int:
        return len(np.unique(self.patient))

    def take(self, which: NDArray[np.bool_] | NDArray[np.int64] | slice) -> Self:
        time = None if self.time is None else self.time[which]
        images = None if self.images is None else self.images.take(which)
        return type(self)(self.x[which], self.y[which], self.patient[which], time, images)
