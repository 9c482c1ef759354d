"""How the joint model follows the averaged updates.

Only elementwise arithmetic and square roots belong here. IEEE 754 fixes their results to the last bit, so
every site and every auditor holds the same model without exchanging it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medquorum.models.rows import Floats
from medquorum.training.options import Adaptive, TrainingOptions

Rule = Callable[[Floats], Floats]
"""From each round's mean update, in turn, to the joint model's move."""

VALIDATION_VALUES = 2

STATISTICS_UNIT = 32.0
"""BatchNorm statistics travel in units of this times (1 + their size). They move far more than weights do and
say nothing of the labels, so at full size they would use up the bound and hide a poisoned update."""


def momentum(decay: float) -> Rule:
    """FedAvg with momentum (Hsu, Qi and Brown 2019)."""
    velocity: Any = 0.0

    def move(delta: Floats) -> Floats:
        nonlocal velocity
        velocity = decay * velocity + delta
        return np.asarray(velocity)

    return move


def adaptive(options: Adaptive, *, yogi: bool) -> Rule:
    """FedAdam and FedYogi (Reddi et al. 2021, Algorithm 2)."""
    m: Any = 0.0
    v: Any = options.tau * options.tau

    def move(delta: Floats) -> Floats:
        nonlocal m, v
        square = delta * delta
        m = options.beta1 * m + (1 - options.beta1) * delta
        v = v - (1 - options.beta2) * (square * np.sign(v - square) if yogi else v - square)
        return np.asarray((options.eta or 1.0) * m / (np.sqrt(v) + options.tau))

    return move


class Joint:
    """An update holds, in a row: a move of the learned values, a move of the statistics, SCAFFOLD's control
    variate, and the validation loss of the model that it started from. Only the first is always there.
    """

    def __init__(self, values: Floats, learned: int, options: TrainingOptions, decay: float = 0.0) -> None:
        self.values, self.learned, self._patience = values, learned, options.patience
        self._options, self._decay, self._moves = options, decay, 0
        self.size = len(values) + learned * (options.strategy == "scaffold")
        """Of an update, without the validation loss."""
        self.losses: list[float] = []
        self._best = values
        if options.strategy in ("fedadam", "fedyogi"):
            self._rule = adaptive(getattr(options, options.strategy), yogi=options.strategy == "fedyogi")
        else:
            self._rule = momentum(options.inertia)

    @property
    def stale(self) -> int:
        """How many models were validated after the best."""
        return len(self.losses) - 1 - int(np.argmin(self.losses)) if self.losses else 0

    @property
    def stopped(self) -> bool:
        return self._patience is not None and self.stale >= self._patience

    @property
    def kept(self) -> Floats:
        """No round follows the last to validate its model. It is kept if the loss was still falling."""
        return self._best if self._patience and self.stale else self.values

    def control(self, update: NDArray[np.floating[Any]]) -> Floats:
        return update[len(self.values) : self.size].astype(np.float64)

    def take(self, update: NDArray[np.floating[Any]]) -> Floats:
        """Move on by one round's mean update. Returns the sites' mean move."""
        delta, statistics, _, validation = np.split(
            update.astype(np.float64), [self.learned, len(self.values), self.size]
        )
        if len(validation) and validation[1] > 0:
            self.losses.append(float(validation[0] / validation[1]))
            self._best = self._best if self.stale else self.values
        delta = delta * self._options.warmth(self._moves + 1) + self._shrinkage
        self._moves += 1
        # Statistics are plain means: momentum could overshoot to a negative variance.
        self.values = self.values + np.concatenate([self._rule(delta), statistics * self._units])
        return np.asarray(delta)

    def as_sent(self, move: Floats, statistics: Floats) -> tuple[Floats, Floats]:
        """What `take` undoes. It is all for the sake of the screen.

        Weight decay adds the same to every site's move, and would make a poisoned site seem to agree with the
        rest. The short steps of a warm-up show most clearly who disagrees, so they are sent at full length.
        """
        return (move - self._shrinkage) / self._options.warmth(self._moves + 1), statistics / self._units

    @property
    def _shrinkage(self) -> Floats:
        share: float = min(1, self._options.rate(self._moves + 1) * self._decay)
        return -share * self.values[: self.learned]

    @property
    def _units(self) -> Floats:
        sizes: Floats = np.abs(self.values[self.learned :])
        return STATISTICS_UNIT * (1 + sizes)
