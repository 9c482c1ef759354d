"""The one table of which options go together. It needs no data, so it is consulted before any is read."""

from collections.abc import Iterator

import msgspec

from medquorum.collective.robust import COORDINATE_RULES
from medquorum.collective.roster import MAX_SITES
from medquorum.errors import InputError
from medquorum.models.options import ModelOptions
from medquorum.runtime.study import Study, StudySource, origin, read_study
from medquorum.training.options import TrainingOptions


def usable_study(source: StudySource, sites: int | None) -> Study:
    """Read a study, and refuse it unless it can run among so many sites. None is for "not known yet"."""
    study = read_study(source)
    for clashes, message in _rules(study, sites):
        if clashes:
            raise InputError(f"{origin(source)}: {message}")
    return study


def _rules(study: Study, sites: int | None) -> Iterator[tuple[bool, str]]:
    data, model, screen = study.data, study.model, study.aggregation.screen
    masked = study.aggregation.protection == "masked"
    yield (
        sites == 1,
        "a study needs more than one site.\n"
        "Give a file for each site, or cut one with --sites or --split-by.",
    )
    yield (
        (sites or 0) > MAX_SITES,
        f"a study has at most {MAX_SITES} sites, and this one would have {sites}.\nMerge some of them.",
    )
    yield (
        masked and sites == 2,
        "masking needs at least three sites: of two, each could subtract its own part from a sum.\n"
        'Add a site, or, if they may see each other\'s figures, set protection = "open" under [aggregation].',
    )
    yield (
        masked and screen in COORDINATE_RULES,
        f'screen = "{screen}" must read every site\'s update, which masking hides.\n'
        'Use screen = "auto", or, if sites may see each other\'s updates, set protection = "open".',
    )
    yield (
        study.exact and screen in COORDINATE_RULES,
        f'screen = "{screen}" combines updates, and an exact fit has none.\n'
        'Use screen = "auto", or set strategy = "fedavg" under [training].',
    )
    yield (
        study.exact and model.name == "mlp",
        'strategy = "newton" fits regressions, not "mlp".\nUse strategy = "fedavg", or leave it out.',
    )
    yield (
        model.name == "cox" and data.time is None,
        'a Cox model needs follow-up time.\nUnder [data], write time = "its column". The label is the event.',
    )
    yield (
        model.name != "cox" and data.time is not None,
        f'data.time is for Cox models, and the model is "{model.name}".\n'
        'Set name = "cox" under [model], or remove it.',
    )
    yield (
        model.name == "cox" and model.site_effects == "none",
        "a Cox model is always stratified by site: shared risk sets would open sums over single patients.\n"
        'Remove site_effects = "none".',
    )
    yield (
        model.outcome in ("value", "count") and bool(data.cases or data.classes),
        f'data.positive and data.classes make classes of the label, and "{model.name}" needs a number.\n'
        'Remove them, or set name = "logistic" under [model].',
    )
    yield (
        model.name == "mlp" and model.l2 > 0,
        'model.l2 is for regressions, and the model is "mlp".\nRemove it.',
    )
    yield (
        model.name != "mlp" and model.hidden != ModelOptions().hidden,
        f'model.hidden is for "mlp", and the model is "{model.name}".\nSet name = "mlp", or remove it.',
    )


def idle_options(study: Study) -> list[str]:
    """A sentence on each option that is set, is harmless, and does nothing under the study's strategy."""
    aggregation = study.aggregation
    if not study.exact:
        if aggregation.on_flag == "stop":
            return []
        return ["aggregation.on_flag has no effect on averaging, which screens each round anew."]
    defaults = msgspec.structs.asdict(TrainingOptions(strategy=study.training.strategy))
    notes = [
        f'training.{key} has no effect on an exact fit. It is for strategy = "fedavg".'
        for key, default in defaults.items()
        if getattr(study.training, key) != default
    ]
    if aggregation.screen not in ("auto", "none"):
        notes.append(f'An exact fit has one screen, so screen = "{aggregation.screen}" acts as "auto".')
    return notes
