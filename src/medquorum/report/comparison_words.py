"""A comparison in words and rows, for the terminal and the report alike."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from medquorum.report import wording
from medquorum.report.comparison import Arm, Comparison
from medquorum.report.paired import Difference, Estimate
from medquorum.report.wording import count

LEVEL = 0.05
LEAST_FOR_WILCOXON = 6
"""With n pairs, the smallest two-sided p-value is 2 / 2**n."""


def settings(studies: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Each study's model, and the settings in which the studies differ."""
    flat = {name: dict(_flat(study, "")) for name, study in studies.items()}
    keys = dict.fromkeys(key for each in flat.values() for key in each if key not in ("name", "seed"))
    shown = [key for key in keys if key == "model.name" or len({each.get(key) for each in flat.values()}) > 1]
    return {
        name: "; ".join(f"{key} = {each[key]}" for key in shown if key in each) for name, each in flat.items()
    }


def _flat(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def design(c: Comparison) -> str:
    seeds, folds = len({each.seed for each in c.repeats}), len({each.fold for each in c.repeats})
    repeats = count(seeds, "seed") + (f" of {folds} folds" if folds > 1 else "")
    patients = round(fmean(each.held_out_patients for each in c.repeats))
    return f"{count(len(c.sites), 'site')}, {repeats}, {count(patients, 'held-out patient')} in a repeat"


def value(key: str, figure: float | None) -> str:
    """More digits than a run's report gives, as the differences are small."""
    if figure is None or wording.in_units(key):
        return wording.number(figure, digits=4)
    return f"{figure:.3f}".replace("-", "\N{MINUS SIGN}")


def interval(key: str, estimate: Estimate) -> str:
    """Cut to the values that the figure can take."""
    if estimate.low is None or estimate.high is None:
        return ""
    least, most = wording.limits(key)
    return f"{value(key, max(estimate.low, least))} to {value(key, min(estimate.high, most))}"


def signed(key: str, gap: float) -> str:
    text = wording.number(abs(gap)) if wording.in_units(key) else f"{abs(gap):.4f}"
    return ("+" if gap > 0 else "\N{MINUS SIGN}") + text if gap else "0"


def gap_interval(key: str, estimate: Estimate) -> str:
    ends = [signed(key, end) for end in (estimate.low, estimate.high) if end is not None]
    return " to ".join(ends)


def verdict(c: Comparison, each: Difference) -> str:
    """Of the first arm against the second."""
    if not each.higher and not each.lower:
        return "the same"
    if each.holm_p is None:
        return "not tested"
    if each.holm_p >= LEVEL:
        return "no clear difference"
    better = wording.better(c.metric)
    higher = each.estimate.mean > 0
    return (
        ("higher" if higher else "lower") if not better else "better" if higher == (better > 0) else "worse"
    )


def shown_arms(c: Comparison) -> list[Arm]:
    return [arm for arm in c.arms if arm.kind != "site"]


def headline(c: Comparison) -> str:
    means = {arm.name: arm.metrics[c.metric].mean for arm in c.arms if c.metric in arm.metrics}
    scored = [study for study in c.studies if study in means]
    if not scored:
        return f"No federated run gave the figure {c.metric}." if c.metric else "No run could be scored."
    name, better = wording.metric_name(c.metric), wording.better(c.metric)
    name = (
        name
        if name.startswith(("AUC", "R", "MAE", "IoU", "Dice", "F1", "Brier"))
        else name[0].lower() + name[1:]
    )
    best = max(scored, key=lambda study: better * means[study])
    text = f"{best} has {'the best' if better and len(scored) > 1 else 'a'} mean {name}"
    text += f"{',' if better and len(scored) > 1 else ' of'} {value(c.metric, means[best])}"
    kinds = {"pooled": "with all data in one place", "single-site": "for the average site alone"}
    beside = [
        f"{value(c.metric, means[arm.name])} {kinds[arm.kind]}"
        for arm in c.arms
        if arm.study == best and arm.kind in kinds and arm.name in means
    ]
    text += f", against {' and '.join(beside)}." if beside else "."
    close = [
        each.first if each.second == best else each.second
        for each in c.differences
        if best in (each.first, each.second)
        and {each.first, each.second} <= c.studies.keys()
        and verdict(c, each) not in ("better", "worse")
    ]
    return text + (
        f" These repeats do not tell it apart from {', '.join(close)}." if close and better else ""
    )


def problems(c: Comparison) -> list[str]:
    lines = []
    for arm in c.arms:
        if causes := Counter(score.problem for score in arm.scores if score.problem):
            times = f"{causes.total()} of {count(len(c.repeats), 'repeat')}"
            lines.append(f"{arm.name} has no score in {times}: {causes.most_common(1)[0][0]}")
    return lines


def caveats(c: Comparison) -> list[str]:
    """What these repeats can and cannot show."""
    repeats, lines = len(c.repeats), []
    if repeats == 1:
        lines.append("One repeat gives no interval and no test. Use more seeds, or folds.")
    elif c.resampled:
        lines.append(
            "The repeats share most of their patients, so the plain t and Wilcoxon p-values are too "
            "small. The intervals and verdicts use Nadeau and Bengio's correction, which is approximate."
        )
    else:
        lines.append(
            "Every repeat holds out the same patients, so intervals and tests cover the randomness of "
            f"training and of cutting into sites, and not the choice of patients.{_own_interval(c)}"
        )
    if 1 < repeats < LEAST_FOR_WILCOXON and c.differences:
        lines.append(
            f"With {repeats} repeats Wilcoxon's p cannot be below {2 / 2**repeats:g}, and the t tests rest "
            "on normal differences, which so few cannot check."
        )
    if any(verdict(c, each) == "no clear difference" for each in c.differences):
        lines.append("No clear difference does not mean equal: the interval says how large one could be.")
    if len(c.studies) > 1:
        lines.append("The best of several studies looks better than it is. Confirm it on other patients.")
    if c.adjusted and any(arm.kind == "pooled" for arm in c.arms):
        lines.append(
            f"An exact fit that adjusts for site ({', '.join(c.adjusted)}) is not the model that its pooled "
            "baseline fits, which has no sites and can gain from telling them apart."
        )
    if c.attacks:
        staged = ", ".join(f"{kind} at {site}" for site, kind in c.attacks.items())
        lines.append(f"The federated runs were attacked ({staged}). The baselines were not.")
    return lines


def _own_interval(c: Comparison) -> str:
    ends = [score.intervals[c.metric] for score in c.arms[0].scores if c.metric in score.intervals]
    if not ends:
        return ""
    half = fmean(high - low for low, high in ends) / 2
    return f" That alone leaves one model's {wording.metric_name(c.metric)} uncertain by about ±{half:.2g}."
