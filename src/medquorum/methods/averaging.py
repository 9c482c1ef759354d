"""Federated averaging (McMahan et al. 2017), and an auditor's replay of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medquorum.collective.sites import Floats, Sites
from medquorum.data.schema import Schema
from medquorum.errors import AuditFailed, InputError, StudyStopped
from medquorum.methods.schema import Prepared
from medquorum.models.coefficients import Coefficient, in_own_units
from medquorum.models.families import outputs
from medquorum.models.fitted import Fitted
from medquorum.models.mlp import Network
from medquorum.models.options import ModelOptions
from medquorum.models.rows import Rows
from medquorum.models.units import Units
from medquorum.training.joint import Momentum
from medquorum.training.local import descend, randomness
from medquorum.training.options import TrainingOptions

FIRST_BOUND = 1.0
"""In standard units, where a whole regression is seldom longer."""

UNSETTLED = 0.02
"""A slope of the pooled loss, in standard units, that is worth following further."""

MOST_PARAMETERS = 20_000_000
UNITS_TOPIC = "standard units"
UPDATE_TOPIC = "update"


@dataclass(frozen=True)
class Averaged:
    saved: Fitted
    coefficients: dict[str, Coefficient]
    """Estimates without standard errors. Empty for a network."""
    alone: Fitted | None
    """The same model trained on this site's rows alone. It never leaves the site."""
    notes: list[str]


async def fit_by_averaging(
    sites: Sites, prepared: Prepared, model: ModelOptions, training: TrainingOptions, seed: int, min_cell: int
) -> Averaged:
    """Train on the training rows. A site with fewer than `min_cell` patients in them sits out."""
    network = Network(model, await _agree_on_units(sites, prepared, model))
    if network.size > MOST_PARAMETERS:
        raise InputError(
            f"The model would have {network.size:,} parameters, and the most is {MOST_PARAMETERS:,}. "
            "Give model.hidden fewer or narrower layers."
        )
    rows = prepared.train
    patients = rows.patients if rows.patients >= min_cell else 0
    # Sites are weighted by patients, but the pooled loss counts rows.
    density = len(rows) / max(1, patients) * prepared.totals.patients / prepared.totals.rows

    def update(joint: Momentum, round: int) -> Floats:
        move = descend(network, joint.parameters, rows, training, round, randomness(seed, sites.name, round))
        move -= _shrinkage(network, training, joint)
        return _clipped(density * network.pace((round - 1) / training.rounds) * move, sites.bound)

    joint = Momentum(network.start(seed), training.inertia)
    await sites.start_averaging(patients, network.size, FIRST_BOUND)
    skipped, slope = 0, 0.0
    for round in range(1, training.rounds + 1):
        step = await sites.average(partial(update, joint, round))
        if step is None:
            skipped += 1
        else:
            move = step + _shrinkage(network, training, joint)
            joint = joint.after(move)
            slope = float(np.abs(move).max()) / (training.rate(round) * training.local_steps)
    if skipped == training.rounds:
        raise StudyStopped("Every round was skipped, so there is no model. The ledger gives the reasons.")
    await sites.leave_out_absent()

    saved = network.fitted(joint.parameters)
    scored = patients and len(prepared.test)
    alone = _train_alone(network, rows, training, seed, sites.name) if scored else None
    return Averaged(
        saved, _coefficients(saved, prepared.schema), alone, _notes(model, training, skipped, slope)
    )


def replay(
    opened: Iterable[tuple[str, Sequence[NDArray[Any]]]],
    schema: Schema,
    model: ModelOptions,
    training: TrainingOptions,
    seed: int,
    saved: Fitted,
    coefficients: dict[str, Coefficient],
) -> None:
    """Raise unless the saved model, to the last bit, and its coefficients follow from what was opened."""
    network = joint = None
    for topic, values in opened:
        if topic == UNITS_TOPIC:
            network = Network(model, Units.unpack(values[0], outputs(schema.classes)))
            joint = Momentum(network.start(seed), training.inertia)
        elif topic == UPDATE_TOPIC and network and joint:
            if values[0].shape != joint.parameters.shape:
                raise AuditFailed("An opened update does not have the size of the study's model.")
            joint = joint.after(values[0] + _shrinkage(network, training, joint))
    if network is None or joint is None:
        raise AuditFailed("The ledger does not hold the start of the averaging.")
    replayed = network.fitted(joint.parameters).parameters
    for name in sorted(replayed.keys() | saved.parameters.keys()):
        if not np.array_equal(replayed.get(name, np.nan), saved.parameters.get(name, np.nan)):
            raise AuditFailed(f'model.safetensors: "{name}" is not what the opened updates add up to.')
    expected = _coefficients(saved, schema)
    for term in sorted(expected.keys() | coefficients.keys()):
        if expected.get(term) != coefficients.get(term):
            raise AuditFailed(f'results.json: the coefficient of "{term}" does not follow from the model.')


async def _agree_on_units(sites: Sites, prepared: Prepared, model: ModelOptions) -> Units:
    # Over all rows, like the schema's own sums: a second set of rows would open the difference.
    x, totals = prepared.rows.x, prepared.totals
    count, sums, squares = await sites.sum([len(x), x.sum(axis=0), np.einsum("ij,ij->j", x, x)], "term means")
    outcome = (
        np.array(totals.outcome_counts) / totals.rows if prepared.schema.classes else [totals.outcome_mean]
    )
    units = Units.of(
        model,
        sums / count,
        squares / count,
        np.array(outcome),
        totals.outcome_scale,
        totals.split_patients[0],
    )
    return Units.unpack(await sites.agree(units.pack(), UNITS_TOPIC), len(units.origin))


def _shrinkage(network: Network, training: TrainingOptions, joint: Momentum) -> Floats:
    """What weight decay adds to every site's move alike. It is taken out of the updates and put back after
    the average, since it would make a poisoned site seem to agree with the rest.
    """
    return -min(1, training.rate(joint.steps + 1) * training.local_steps * network.decay) * joint.parameters


def _clipped(update: Floats, bound: float) -> Floats:
    length = float(np.linalg.norm(update))
    return update * (bound / length) if length > bound else update


def _train_alone(network: Network, rows: Rows, training: TrainingOptions, seed: int, site: str) -> Fitted:
    own = Momentum(network.start(seed), training.inertia)
    for round in range(1, training.rounds + 1):
        own = own.after(
            descend(network, own.parameters, rows, training, round, randomness(seed, site, round))
        )
    return network.fitted(own.parameters)


def _coefficients(saved: Fitted, schema: Schema) -> dict[str, Coefficient]:
    return {} if saved.name == "mlp" else in_own_units(saved, schema.terms, schema.classes)


def _notes(model: ModelOptions, training: TrainingOptions, skipped: int, slope: float) -> list[str]:
    notes = []
    if model.name != "mlp":
        adjusted = "" if model.name == "cox" else " and not adjusted for site"
        notes.append(
            f"Averaging gives estimates that are approximate{adjusted}, with no standard errors. "
            'To read the coefficients as effects, fit with strategy = "newton".'
        )
    if slope > UNSETTLED:
        notes.append(
            f"The model was still changing in the last of its {training.rounds} rounds. "
            "More training.rounds may improve it."
        )
    if skipped:
        notes.append(f"{skipped} of {training.rounds} rounds were skipped, so the model may be undertrained.")
    return notes
