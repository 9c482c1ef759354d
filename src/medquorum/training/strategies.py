"""What a site does in one round under each strategy, over flat vectors, for NumPy and PyTorch models alike.

FedAdam and FedYogi differ from FedAvg only in how the joint model moves, which is in `joint`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from medquorum.models.rows import Floats


@dataclass(frozen=True)
class Correction:
    """Adds mu / 2 |w - start|^2 + shift . (w - start) to the local loss."""

    mu: float = 0.0
    shift: Any = None

    def gradient(self, drift: Any) -> Any:
        """`drift` is w - start. It and `shift` may be arrays or tensors."""
        return self.mu * drift if self.shift is None else self.mu * drift + self.shift

    def loss(self, drift: Floats) -> float:
        return float(drift @ self.gradient(drift / 2))


@dataclass(frozen=True)
class Walk:
    """Where a round's local steps led."""

    move: Floats
    slope: Floats
    """The mean of the corrected gradients along the way, under SGD. Only SCAFFOLD needs it."""
    statistics: Floats = field(default_factory=lambda: np.zeros(0))
    """How far BatchNorm's statistics moved."""
    control: Floats = field(default_factory=lambda: np.zeros(0))


class Learner(Protocol):
    """A model with one site's rows. `values` are the learned parameters, and then any statistics."""

    def effort(self, rows: float) -> float:
        """How many gradients add up to a round's move at a site of that size: FedNova's |a|."""

    def walk(self, values: Floats, round: int, correction: Correction) -> Walk:
        """It depends on no earlier call, so a restarted site can skip the rounds that are done."""

    def validation_loss(self, values: Floats) -> float: ...


@dataclass(frozen=True)
class Turn:
    walk: Callable[[Correction], Walk]
    mu: float
    effort: float
    """This site's, as a multiple of the sites' weighted mean."""
    control: Floats
    own_control: Floats


def fedavg(turn: Turn) -> Walk:
    """McMahan et al. 2017."""
    return turn.walk(Correction())


def fedprox(turn: Turn) -> Walk:
    """Li et al. 2020: a spring holds the site near the joint model."""
    return turn.walk(Correction(mu=turn.mu))


def scaffold(turn: Turn) -> Walk:
    """Karimireddy et al. 2020, option II: every step is corrected by how this site's gradient differs.

    A site sends its new control variate, not the change in it. The mean is then the paper's when all take
    part, and one that is clipped or left out leaves no lasting error behind.
    """
    shift = turn.control - turn.own_control
    walk = turn.walk(Correction(shift=shift))
    return replace(walk, control=walk.slope - shift)


def fednova(turn: Turn) -> Walk:
    """Wang et al. 2020: a site that takes more steps does not pull harder."""
    walk = turn.walk(Correction())
    return replace(walk, move=walk.move / turn.effort)


STRATEGIES: dict[str, Callable[[Turn], Walk]] = {
    "fedavg": fedavg,
    "fedprox": fedprox,
    "scaffold": scaffold,
    "fednova": fednova,
    "fedadam": fedavg,
    "fedyogi": fedavg,
}
PLAIN_STEPS = ("scaffold", "fednova")
"""These take a move for a sum of gradients, which is true of SGD and not of Adam."""
