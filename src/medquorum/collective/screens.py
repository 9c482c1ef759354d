"""Screens: pure functions from inner products and weights to the sites left out, each with a reason."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from medquorum.collective.sites import Floats

MEMORY = 30
"""How many past rounds a screen is shown."""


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


@dataclass(frozen=True)
class Judged:
    evidence: Evidence
    excluded: Mapping[str, str]


Screen = Callable[[Evidence, Sequence[Judged]], dict[str, str]]


def norm(now: Evidence, past: Sequence[Judged]) -> dict[str, str]:
    lengths = np.sqrt(np.diag(now.gram))
    return {
        site: f"its update was {length / now.bound:.1f} times as long as the bound"
        for site, length in zip(now.sites, lengths, strict=True)
        if length > 1.2 * now.bound
    }


SCREENS: dict[str, Screen] = {"norm": norm, "auto": norm}


def next_bound(last: Judged) -> float:
    """The next round's norm bound. No f sites can inflate it."""
    return 2 * float(np.median(np.sqrt(np.diag(last.evidence.gram)))) or last.evidence.bound
