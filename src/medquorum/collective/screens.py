"""Screens: pure functions from inner products and weights to the sites left out, each with a reason.

Every site and every auditor must reach the same verdict, so nothing here calls BLAS or a transcendental
function, and sums are taken in one fixed order.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from medquorum.collective.sites import Floats

MEMORY = 30
"""How many past rounds a screen is shown."""

HEADROOM = 2.0
"""The norm bound, in median lengths of the round before."""

TOLERANCE = 1.2
"""Honest sites clip to the bound, but a sketch gives a length only to about 2%."""

SMALLEST_BOUND, LARGEST_BOUND = 2.0**-30, 2.0**30


@dataclass(frozen=True)
class Evidence:
    """What is opened about one round's updates before any of them is."""

    sites: tuple[str, ...]
    gram: Floats
    """Inner products of the unweighted updates. For long updates they are estimates from sketches."""
    weights: Floats
    bound: float
    faults: int
    """f: how many of the study's sites may be faulty."""
    spare: int
    """How many of `sites` can be left out before the round must be skipped."""

    @cached_property
    def lengths(self) -> Floats:
        return np.sqrt(np.maximum(np.diag(self.gram), 0))

    @cached_property
    def cosines(self) -> Floats:
        """0 for an empty update."""
        lengths = np.where(self.lengths > 0, self.lengths, np.inf)
        return np.clip(self.gram / np.outer(lengths, lengths), -1, 1)


@dataclass(frozen=True)
class Judged:
    evidence: Evidence
    excluded: Mapping[str, str]


Screen = Callable[[Evidence, Sequence[Judged]], dict[str, str]]


def row_sums(matrix: Floats) -> Floats:
    """Added from left to right, whatever the processor."""
    return np.add.accumulate(matrix, axis=-1)[..., -1]


def norm(now: Evidence, past: Sequence[Judged]) -> dict[str, str]:
    """Leave out every update beyond the bound, even if the round must then be skipped."""
    return {
        site: f"its update was {length / now.bound:.1f} times as long as the bound"
        for site, length in zip(now.sites, now.lengths, strict=True)
        if length > TOLERANCE * now.bound
    }


def multi_krum(now: Evidence, past: Sequence[Judged]) -> dict[str, str]:
    """Blanchard et al. 2017: leave out the f updates that lie farthest from their neighbours."""
    return _farthest(now, min(now.faults, now.spare))


def krum(now: Evidence, past: Sequence[Judged]) -> dict[str, str]:
    """Keep as few updates as may be opened: Krum's single winner, where the protection allows it."""
    return _farthest(now, min(len(now.sites) - 1, now.spare))


def _farthest(now: Evidence, count: int) -> dict[str, str]:
    excluded = norm(now, ())
    squares = np.diag(now.gram)
    distances = np.sort(squares[:, None] + squares - 2 * now.gram, axis=1)
    neighbours = max(1, len(now.sites) - now.faults - 2)
    scores = row_sums(distances[:, : neighbours + 1])
    for place in np.argsort(-scores, kind="stable"):
        if len(excluded) < count:
            excluded.setdefault(now.sites[place], "its update was among the farthest from its neighbours")
    return excluded


SCREENS: dict[str, Screen] = {"auto": norm, "norm": norm, "krum": krum, "multi-krum": multi_krum}


def next_bound(last: Judged) -> float:
    """The next round's norm bound. No f sites can inflate it or collapse it.

    With more than 2f lengths the median lies between two honest ones. With fewer, or if most sites had
    nothing to send, the bound stays.
    """
    seen = last.evidence
    if len(seen.sites) <= 2 * seen.faults:
        return seen.bound
    typical = min(float(np.median(seen.lengths)), seen.bound)
    return min(max(HEADROOM * typical, SMALLEST_BOUND), LARGEST_BOUND) if typical else seen.bound
