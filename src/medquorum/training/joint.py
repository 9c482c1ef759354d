"""How the joint model follows the averaged updates.

Only elementwise arithmetic belongs here. IEEE 754 fixes its result to the last bit, so every site and every
auditor holds the same model without exchanging it.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from medquorum.models.rows import Floats


@dataclass(frozen=True)
class Momentum:
    """FedAvg with momentum (Hsu, Qi and Brown 2019)."""

    parameters: Floats
    inertia: float
    velocity: Floats | float = 0.0
    steps: int = 0

    def after(self, step: NDArray[np.floating[Any]]) -> Self:
        velocity = self.inertia * self.velocity + step.astype(np.float64)
        return type(self)(self.parameters + velocity, self.inertia, velocity, self.steps + 1)
