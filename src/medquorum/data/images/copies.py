"""Find inputs that are the same, and pictures that are the same but for resizing or compression."""

from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from medquorum.data.images.pixels import resized

THUMBNAIL = 16
ALIKE = 0.99  # correlation of two thumbnails
MOST_COMPARED = 20_000  # All pairs are compared, so a larger site is searched for exact copies alone.
BLOCK = 512


class Copies:
    def __init__(self, inputs: int) -> None:
        self._first: dict[bytes, int] = {}
        self._like = np.arange(inputs)
        self._thumbnails = np.zeros((inputs if inputs <= MOST_COMPARED else 0, THUMBNAIL**2), np.float32)

    def add(self, row: int, samples: NDArray[Any]) -> None:
        self._like[row] = self._first.setdefault(blake3(samples.tobytes()).digest(), row)
        if len(self._thumbnails) and samples.ndim == 4 and len(samples) == 1:
            grey = samples.mean(axis=1, dtype=np.float32)[..., None]
            small = resized(grey, (THUMBNAIL, THUMBNAIL)).ravel()
            if np.ptp(small):
                self._thumbnails[row] = (small - small.mean()) / (small.std() * THUMBNAIL)

    def groups(self) -> list[list[int]]:
        like = self._like.copy()
        for start in range(0, len(self._thumbnails), BLOCK):
            near = self._thumbnails[start : start + BLOCK] @ self._thumbnails[: start + BLOCK].T > ALIKE
            for place in np.flatnonzero(near.any(axis=1)):
                like[start + place] = like[near[place].argmax()]
        groups: dict[int, list[int]] = {}
        for row, first in enumerate(like.tolist()):
            groups.setdefault(first, []).append(row)
        return [rows for rows in groups.values() if len(rows) > 1]
