"""One site's work in one round."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from medquorum.models.rows import Floats, Rows
from medquorum.models.trainable import Trainable
from medquorum.training.options import TrainingOptions

SMALLEST_BATCH = 256
MOST_HALVINGS = 40


def randomness(seed: int, site: str, round: int) -> np.random.Generator:
    """Depends on no earlier round, so a restarted site can skip the rounds that are done."""
    return np.random.default_rng([seed % 2**64, round, *site.encode()])


def descend(
    model: Trainable,
    start: Floats,
    rows: Rows,
    options: TrainingOptions,
    round: int,
    rng: np.random.Generator,
) -> Floats:
    """How far some steps of gradient descent on this site's rows move the parameters from `start`.

    A step that would raise its batch's loss is halved until it does not, so it cannot diverge.
    """
    rate = options.rate(round)
    parameters = start
    for batch in islice(_batches(rows, options, rng), options.local_steps):
        loss, gradient = model.gradient(parameters, batch)
        for _ in range(MOST_HALVINGS):
            trial = parameters - rate * gradient
            if model.loss(trial, batch) <= loss:
                parameters = trial
                break
            rate /= 2
    return parameters - start


def _batches(rows: Rows, options: TrainingOptions, rng: np.random.Generator) -> Iterator[Rows]:
    """Endless passes over the rows, each in a new order. A site without rows has none."""
    size = options.batch_size or max(SMALLEST_BATCH, len(rows) // options.local_steps)
    count = len(rows) // size
    while len(rows):
        if count < 2:
            yield rows
        else:
            yield from map(rows.take, np.array_split(rng.permutation(len(rows)), count))
