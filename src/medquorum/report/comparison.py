"""`comparison.json`: studies and their baselines over several repeats."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import Literal

import msgspec

from medquorum.report.paired import Difference, Estimate, difference, estimate, with_holm

Kind = Literal["federated", "pooled", "single-site", "site"]
HEADLINES = ("dice", "auc", "concordance", "rmse")


class Score(msgspec.Struct, frozen=True, omit_defaults=True):
    """One model on one repeat's held-out patients."""

    metrics: dict[str, float] = {}
    intervals: dict[str, tuple[float, float]] = {}
    """From the sampling of these patients alone."""
    problem: str | None = None
    """Why there are no figures."""
    folder: str | None = None
    """A federated run's folder, within the comparison's."""


class Repeat(msgspec.Struct, frozen=True):
    seed: int
    fold: int | None
    training_patients: int
    held_out_patients: int

    @property
    def name(self) -> str:
        return f"seed {self.seed}" + (f", fold {self.fold}" if self.fold else "")


class Arm(msgspec.Struct, frozen=True):
    """One way to train. `single-site` is the mean, in each repeat, of the study's arms of kind `site`."""

    name: str
    study: str
    kind: Kind
    scores: list[Score]
    """One for each repeat."""
    site: str | None = None
    metrics: dict[str, Estimate] = {}

    def values(self, key: str) -> list[float]:
        return [score.metrics[key] for score in self.scores if key in score.metrics]


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    label: str
    studies: dict[str, str]
    """Each study's settings, in a line."""
    sites: list[str]
    repeats: list[Repeat]
    resampled: bool
    """Whether the repeats hold out different patients."""
    attacks: dict[str, str] = {}
    adjusted: list[str] = []
    """The studies that adjust for site, as their pooled baseline cannot."""
    metric: str = ""
    """The figure that `differences` are of."""
    arms: list[Arm]
    differences: list[Difference] = []

    @property
    def overlap(self) -> float:
        return self.resampled * fmean(
            each.held_out_patients / each.training_patients for each in self.repeats
        )

    def arm(self, study: str, kind: Kind = "federated") -> Arm:
        return {(each.study, each.kind): each for each in self.arms}[study, kind]


def arm_name(study: str, kind: Kind, site: str | None = None) -> str:
    endings = {
        "federated": "",
        "pooled": ", pooled",
        "single-site": ", single site",
        "site": f", {site} alone",
    }
    return study + endings[kind]


def analysed(raw: Comparison) -> Comparison:
    """Add the single-site means, every arm's estimates, and the paired differences."""
    arms = []
    for study in raw.studies:
        own = [arm for arm in raw.arms if arm.study == study]
        sites = [arm for arm in own if arm.kind == "site"]
        means = [_mean(scores) for scores in zip(*(arm.scores for arm in sites), strict=True)]
        single = [Arm(arm_name(study, "single-site"), study, "single-site", means)] if sites else []
        arms += [*(arm for arm in own if arm.kind != "site"), *single, *sites]
    arms = [msgspec.structs.replace(arm, metrics=_estimates(arm, raw.overlap)) for arm in arms]
    known = [key for arm in arms for key in arm.metrics]
    metric = raw.metric or next((key for key in HEADLINES if key in known), "")
    federated = {arm.study: arm for arm in arms if arm.kind == "federated"}
    questions = [
        list(combinations(federated.values(), 2)),
        *(
            [(federated[arm.study], arm) for arm in arms if arm.kind == kind]
            for kind in ("pooled", "single-site")
        ),
    ]
    differences = [
        each for pairs in questions for each in with_holm(_differences(pairs, metric, raw.overlap))
    ]
    return msgspec.structs.replace(raw, metric=metric, arms=arms, differences=differences)


def _mean(scores: Sequence[Score]) -> Score:
    """Over the sites that could train alone."""
    keys = dict.fromkeys(key for score in scores for key in score.metrics)
    return Score({key: fmean(s.metrics[key] for s in scores if key in s.metrics) for key in keys})


def _estimates(arm: Arm, overlap: float) -> dict[str, Estimate]:
    keys = dict.fromkeys(key for score in arm.scores for key in score.metrics)
    return {key: estimate(arm.values(key), overlap) for key in keys}


def _differences(pairs: Sequence[tuple[Arm, Arm]], key: str, overlap: float) -> list[Difference]:
    found = []
    for first, second in pairs:
        both = [(a.metrics, b.metrics) for a, b in zip(first.scores, second.scores, strict=True)]
        if values := [(a[key], b[key]) for a, b in both if key in a and key in b]:
            found.append(difference(first.name, second.name, values, overlap))
    return found
