"""The forest plot: a row for each term, grouped by class."""

import math
from dataclasses import dataclass

from medquorum.models.coefficients import Coefficient
from medquorum.report.axes import Axis, linear_axis
from medquorum.report.results import Results

_RATIO_TICKS = [(1.05, 1.1), (1.1, 1.25), (1.25, 1.5), (1.5, 2), (2, 4), (3, 10), (5, 25), (10, 100)]


@dataclass(frozen=True)
class Forest:
    """On the coefficients' scale, which for ratios is the logarithm."""

    axis: Axis
    groups: dict[str, dict[str, Coefficient]]
    """Terms by class, under "" unless there are more than two classes."""
    has_intervals: bool
    has_p_values: bool


def forest(results: Results) -> Forest | None:
    if not results.coefficients:
        return None
    prefixes = sorted(results.classes[1:], key=len, reverse=True) if len(results.classes) > 2 else []
    groups: dict[str, dict[str, Coefficient]] = {}
    for term, each in results.coefficients.items():
        group = next((name for name in prefixes if term.startswith(f"{name}:")), None)
        groups.setdefault(group or "", {})[term if group is None else term[len(group) + 1 :]] = each
    slopes = [each for terms in groups.values() for term, each in terms.items() if term != "intercept"]
    # A separated term has a runaway estimate and no ratio. It is not drawn, and must not squash the others.
    drawn = [each for each in slopes if each.ratio is not None or not results.ratio_name]
    bounded = [end for each in drawn for end in (each.low, each.high) if end is not None]
    reaches = sorted(abs(end) for end in bounded or [each.estimate for each in drawn] if math.isfinite(end))
    reach = min(reaches[-1], 1.5 * reaches[len(reaches) * 9 // 10]) if reaches else 1.0
    axis = _ratio_axis(reach) if results.ratio_name else linear_axis([-reach, reach], steps=4)
    everything = results.coefficients.values()
    return Forest(
        axis,
        groups,
        any(each.std_error is not None for each in everything),
        any(each.p_value is not None for each in everything),
    )


def _ratio_axis(reach: float) -> Axis:
    inner, outer = next((pair for pair in _RATIO_TICKS if math.log(pair[1]) >= reach), _RATIO_TICKS[-1])
    above = [(math.log(tick), f"{tick:g}") for tick in (inner, outer)]
    below = [(-math.log(tick), f"{1 / tick:.2g}") for tick in (outer, inner)]
    return Axis(-math.log(outer), math.log(outer), [*below, (0.0, "1"), *above])
