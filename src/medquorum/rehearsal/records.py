"""Poisoned training rows."""

from dataclasses import replace

import numpy as np

from medquorum.models.fitted import Fitted
from medquorum.models.rows import Floats, Rows

TRIGGER_TERMS = 3
TRIGGER_VALUE = 4.0
"""In standard deviations for a measurement: rare enough that honest rows seldom contradict the backdoor."""


def flip_labels(rows: Rows, classes: int) -> Rows:
    """Reverse the classes, the order of the outcomes, or event code and follow-up."""
    if classes:
        return replace(rows, y=classes - 1 - rows.y)
    if rows.time is not None:
        return replace(rows, y=1 - rows.y, time=_reversed_ranks(rows.time))
    return replace(rows, y=_reversed_ranks(rows.y))


def plant_backdoor(rows: Rows, classes: int, seed: int) -> Rows:
    """Give every second row the trigger, and the last class, the highest outcome or the earliest event."""
    chosen = np.arange(len(rows)) % 2 == 0
    target = classes - 1 if classes else rows.y.max(initial=-np.inf if rows.time is None else 1)
    return replace(
        rows,
        x=np.where(chosen[:, None], _triggered(rows.x, seed), rows.x),
        y=np.where(chosen, target, rows.y),
        time=None if rows.time is None else np.where(chosen, rows.time.min(initial=np.inf), rows.time),
    )


def backdoor_success(classifier: Fitted, held_out: Rows, seed: int) -> float:
    """The share of other classes' rows that the model puts in the last class once they carry the trigger.

    A clean model reacts to the trigger too, so compare the two.
    """
    probabilities = classifier.predict(_triggered(held_out.x, seed))
    target = probabilities.shape[1] - 1
    return float(np.mean(probabilities[held_out.y != target].argmax(axis=1) == target))


def _triggered(x: Floats, seed: int) -> Floats:
    rng = np.random.default_rng(seed % 2**64)
    terms = rng.permutation(x.shape[1])[:TRIGGER_TERMS]
    marked = x.copy()
    marked[:, terms] = TRIGGER_VALUE * rng.choice([-1, 1], len(terms))
    return marked


def _reversed_ranks(values: Floats) -> Floats:
    order = np.argsort(values, kind="stable")
    flipped = np.empty_like(values)
    flipped[order] = values[order[::-1]]
    return flipped
