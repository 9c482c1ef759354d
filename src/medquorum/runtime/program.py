"""The program that every site runs, in a simulation as in a consortium, and its replay for an audit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from medquorum.collective.sites import Floats, Sites
from medquorum.data.tables import Table
from medquorum.errors import AuditFailed, InputError
from medquorum.methods import averaging, exact
from medquorum.methods.evaluation import Evaluation, evaluate, local_gain
from medquorum.methods.schema import Prepared, prepare
from medquorum.models.families import FAMILIES
from medquorum.models.fitted import Fitted
from medquorum.report.results import Results
from medquorum.runtime.compatibility import idle_options
from medquorum.runtime.saved import MODEL_FILE, Model
from medquorum.runtime.study import Study


@dataclass(frozen=True)
class Outcome:
    model: bytes
    """`model.safetensors`. Like `results`, it is the same at every site."""
    results: Results
    local: list[str]
    """For this site's eyes only."""


async def run_study(
    sites: Sites, study: Study, table: Table, poison: Callable[[Prepared], Prepared] | None = None
) -> Outcome:
    """Agree on a schema, fit, and score the held-out patients. Only a rehearsal passes `poison`."""
    everyone, outcome, min_cell = list(sites.names), study.model.outcome, study.data.min_cell
    prepared = await prepare_study(sites, study, table)
    schema = prepared.schema
    # The held-out rows that are scored stay clean, so that they measure a rehearsed attack's harm.
    fit = await fit_study(sites, study, poison(prepared) if poison else prepared)
    scored = fit.scored if isinstance(fit, exact.ExactFit) else fit.saved
    evaluation = await score_study(sites, study, prepared, scored)

    geometry = sites.geometry
    results = Results(
        name=study.name,
        sites=everyone,
        label=schema.label,
        classes=schema.classes,
        model=study.model,
        strategy=study.strategy,
        aggregation=study.aggregation,
        min_cell=min_cell,
        rows=prepared.totals.rows,
        patients=prepared.totals.patients,
        features=schema.columns,
        metrics=evaluation.metrics,
        evaluation=evaluation,
        coefficients=fit.coefficients,
        ratio_name=FAMILIES[study.model.name].ratio_name if fit.coefficients else None,
        rounds=list(sites.rounds),
        geometry=geometry if geometry.sites else None,
        contributions=geometry.contributions,
        notes=[*idle_options(study), *prepared.notes, *fit.notes, *evaluation.notes],
    )
    local = local_gain(scored, fit.alone, prepared.test, outcome)
    return Outcome(Model(schema, fit.saved).to_bytes(), results, local)


async def prepare_study(sites: Sites, study: Study, table: Table) -> Prepared:
    return await prepare(sites, table, study.data, study.model.outcome, study.seed)


async def fit_study(sites: Sites, study: Study, prepared: Prepared) -> exact.ExactFit | averaging.Averaged:
    """`compare` has a lone site run this for its baselines."""
    min_cell = study.data.min_cell
    if study.exact:
        return await exact.fit_exactly(sites, prepared, study.model, study.aggregation, min_cell)
    return await averaging.fit_by_averaging(
        sites, prepared, study.model, study.training, study.seed, min_cell
    )


async def score_study(sites: Sites, study: Study, prepared: Prepared, fitted: Fitted | None) -> Evaluation:
    classes, min_cell = prepared.schema.classes, study.data.min_cell
    return await evaluate(sites, fitted, prepared.test, study.model.outcome, classes, min_cell)


def replay(
    study: Study, model: bytes, results: Results, opened: Iterable[tuple[str, tuple[Floats, ...]]]
) -> None:
    """Raise `AuditFailed` unless the model and its coefficients follow from what the sites opened."""
    try:
        saved = Model.from_bytes(model, MODEL_FILE)
    except InputError as error:
        raise AuditFailed(str(error)) from None
    stated = (results.name, results.model, results.strategy, results.aggregation, results.min_cell)
    if stated != (study.name, study.model, study.strategy, study.aggregation, study.data.min_cell):
        raise AuditFailed("results.json describes another study than the one on the ledger.")
    if study.exact:
        exact.replay(opened, saved.schema, study.model, saved.fitted, results.coefficients)
    else:
        averaging.replay(
            opened, saved.schema, study.model, study.training, study.seed, saved.fitted, results.coefficients
        )
