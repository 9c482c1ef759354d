"""Results to render: real evaluations of generated data, with made-up coefficients and rounds."""

import msgspec
import numpy as np

from medquorum.collective.options import AggregationOptions
from medquorum.collective.sites import Geometry, Round
from medquorum.models.coefficients import Coefficient
from medquorum.models.options import ModelOptions
from medquorum.report.results import Disclosure, Results
from tests.methods.held_out import cohort, scored

RATIOS = {"logistic": "odds ratio", "poisson": "rate ratio", "cox": "hazard ratio"}


def coefficient(estimate, error):
    if error is None:
        return Coefficient(estimate, ratio=float(np.exp(estimate)))
    ends = estimate - 1.96 * error, estimate + 1.96 * error
    return Coefficient(estimate, error, *ends, 0.03, *np.exp([estimate, *ends]).tolist())


def example(
    model="logistic", *, classes=2, sites=5, rounds=30, terms=12, errors=True, rows=600, shift=0.0, **changes
):
    """The last site pulls against the others, and is left out from round 3 on."""
    rng, options = np.random.default_rng(0), ModelOptions(model)
    names = [f"site-{at + 1:02}" for at in range(sites)]
    labels = [f"class {k}" for k in range(classes)] if options.outcome == "classes" else []
    evaluation, _ = scored(*cohort(options.outcome, rows, classes=classes, shift=shift))
    prefixes = [f"{label}:" for label in labels[1:]] if len(labels) > 2 else [""]
    coefficients = {
        prefix + term: coefficient(rng.normal(0, 0.6), rng.uniform(0.05, 0.5) if errors else None)
        for prefix in prefixes
        for term in ["intercept", *(f"column_{at}=level" for at in range(terms))]
    }
    history = []
    for number in range(1, rounds + 1):
        out = {names[-1]: f"its update was {rng.uniform(2, 4):.1f} times the bound"} if number > 2 else {}
        out |= {name: "it was absent" for name in names[:-1] if rng.random() < 0.01}
        history.append(Round(number, [name for name in names if name not in out], out))
    updates = rng.normal(1, 0.7, (sites, 6))
    updates[-1] *= -1
    updates /= np.linalg.norm(updates, axis=1, keepdims=True)
    results = Results(
        name="Example study",
        sites=names,
        label="outcome",
        classes=labels,
        model=options,
        strategy="newton" if errors else "fedavg",
        aggregation=AggregationOptions(),
        min_cell=5,
        rows=4 * rows,
        patients=4 * rows,
        features=["age", "sex"],
        metrics=evaluation.metrics,
        evaluation=evaluation,
        coefficients={} if model == "mlp" else coefficients,
        ratio_name=RATIOS.get(model),
        rounds=history,
        geometry=Geometry(names, (updates @ updates.T).tolist(), {}),
        contributions={} if errors else dict.fromkeys(names[:-1], 1 / (sites - 1)),
        notes=evaluation.notes,
        fingerprints={name: rng.bytes(16).hex() for name in names},
        disclosures=[Disclosure("column names", "gather", 1, 0), Disclosure("held-out totals", "sum", 1, 18)],
    )
    return msgspec.structs.replace(results, **changes)
