"""The study file's `[training]` table."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta


class TrainingOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """All but `strategy` concern averaging alone."""

    strategy: Literal["newton", "fedavg"] | None = None
    """Newton's method for a regression and averaging for any other model, unless set."""
    rounds: Annotated[int, Meta(ge=1, le=100_000)] = 30
    local_steps: Annotated[int, Meta(ge=1, le=100_000)] = 5
    """Gradient steps that each site takes in a round."""
    batch_size: Annotated[int, Meta(ge=2)] | None = None
    """Rows in a step. Unless set, enough to see every row once a round, and at least 256."""
    learning_rate: Annotated[float, Meta(gt=0, le=1000)] = 0.2
    """The first round's step size, on standardised terms and outcome. It falls over the rounds."""
    momentum: Annotated[float, Meta(ge=0, lt=1)] | None = None
    """The share of the joint model's last move that it repeats (Hsu et al. 2019). 0 is plain FedAvg."""

    @property
    def inertia(self) -> float:
        """`momentum`, or else 0.7, and less in a run too short for an overshoot to die away."""
        return min(0.7, self.rounds / (self.rounds + 12)) if self.momentum is None else self.momentum

    def rate(self, round: int) -> float:
        """Long steps make progress early. Short ones keep a site from drifting towards a model of its own,
        which would bias the average.
        """
        return self.learning_rate * (1 - (round - 1) / self.rounds)
