"""Standard units for gradient training, from a few pooled means."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from medquorum.models.options import ModelOptions
from medquorum.models.rows import Floats

LEAST_VARIANCE = 0.01
"""A level rarer than about 1% is not stretched further, so that a few patients cannot dominate an update."""

LEAST_RATE = 1e-4
"""Stands in for the share of a class, or the rate of an event, that nobody has."""


@dataclass(frozen=True)
class Units:
    centre: Floats
    scale: Floats
    """Of each term."""
    origin: Floats
    """The scores of a model that knows only the outcome's mean."""
    spread: Floats
    """A square matrix, from standard outputs to scores."""
    curvature: float
    """What the loss is divided by."""
    patients: float

    @classmethod
    def of(
        cls,
        model: ModelOptions,
        means: Floats,
        squares: Floats,
        outcome: Floats,
        deviation: float,
        patients: int,
    ) -> Self:
        """From the terms' means and mean squares, and the outcome's mean or its classes' shares."""
        rates = np.maximum(outcome, LEAST_RATE)
        if model.outcome == "classes":
            # A square root of the inverse of the information, which unequal classes would leave lopsided.
            origin, curvature = np.log(rates[1:] / rates[0]), 1.0
            spread = np.linalg.cholesky(np.diag(1 / rates[1:]) + 1 / rates[0])
        elif model.outcome == "value":
            deviation = deviation or 1.0
            origin, spread, curvature = outcome, np.array([[deviation]]), deviation**2
        else:
            origin, spread, curvature = np.log(rates), np.ones((1, 1)), float(rates[0])
        ridge = model.l2 * float(np.square(spread).sum()) / curvature
        scale = np.sqrt(np.maximum(squares - means**2, LEAST_VARIANCE) + ridge)
        return cls(means, scale, origin, spread, curvature, patients)

    def pack(self) -> Floats:
        return np.concatenate(
            [[self.curvature, self.patients], self.origin, self.spread.ravel(), self.centre, self.scale]
        )

    @classmethod
    def unpack(cls, packed: Floats, outputs: int) -> Self:
        sizes, origin, spread, terms = np.split(packed, np.cumsum([2, outputs, outputs**2]))
        centre, scale = np.split(terms, 2)
        return cls(centre, scale, origin, spread.reshape(outputs, outputs), *sizes.tolist())
