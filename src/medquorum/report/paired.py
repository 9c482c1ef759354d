"""Means over repeats, and paired tests between two arms.

Repeats that split one data set anew share most of their patients, so their scores are correlated and the
plain t test finds too much. Nadeau and Bengio (2003) widen the variance of the mean from 1/n to
1/n + test/train times that of one repeat. `overlap` is that ratio, and 0 for a fixed test set.
"""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

DIGITS = 6
"""Figures carry seven digits, so a smaller difference is a tie."""


class Estimate(msgspec.Struct, frozen=True):
    """A mean over repeats. It has no interval if there is one repeat, or if all agree."""

    mean: float
    repeats: int
    sd: float | None = None
    low: float | None = None
    high: float | None = None


class Difference(msgspec.Struct, frozen=True):
    """`first` minus `second`, over the repeats in which both were scored."""

    first: str
    second: str
    estimate: Estimate
    higher: int
    lower: int
    """The repeats in which `first` is higher, and lower."""
    t_p: float | None = None
    """The plain paired t test. All p-values are two-sided."""
    wilcoxon_p: float | None = None
    corrected_p: float | None = None
    """The t test that goes with the interval."""
    holm_p: float | None = None
    """`corrected_p`, allowing for the number of differences of its kind."""


def estimate(values: Sequence[float], overlap: float) -> Estimate:
    from scipy.special import stdtrit

    mean, count = float(np.mean(values)), len(values)
    if count == 1:
        return Estimate(mean, count)
    if min(values) == max(values):
        return Estimate(values[0], count, 0.0)
    half = float(stdtrit(count - 1, 0.975)) * _standard_error(values, overlap)
    return Estimate(mean, count, float(np.std(values, ddof=1)), mean - half, mean + half)


def difference(first: str, second: str, pairs: Sequence[tuple[float, float]], overlap: float) -> Difference:
    from scipy import stats

    left, right = np.array(pairs).T
    digits = DIGITS - math.ceil(math.log10(np.abs(pairs).max() or 1))
    gaps = np.round(left - right, digits) + 0.0
    found = estimate(gaps.tolist(), overlap)
    counted = Difference(first, second, found, int((gaps > 0).sum()), int((gaps < 0).sum()))
    if not found.sd:
        return counted
    statistic = abs(found.mean) / _standard_error(gaps.tolist(), overlap)
    return msgspec.structs.replace(
        counted,
        t_p=float(stats.ttest_1samp(gaps, 0).pvalue),
        wilcoxon_p=float(stats.wilcoxon(gaps).pvalue),
        corrected_p=float(2 * stats.t.sf(statistic, len(gaps) - 1)),
    )


def with_holm(differences: Sequence[Difference]) -> list[Difference]:
    """Holm's step-down adjustment (1979), which holds however the tests depend on one another."""
    tested = sorted(
        (each.corrected_p, at) for at, each in enumerate(differences) if each.corrected_p is not None
    )
    adjusted, highest = list(differences), 0.0
    for rank, (p, at) in enumerate(tested):
        highest = min(1.0, max(highest, (len(tested) - rank) * p))
        adjusted[at] = msgspec.structs.replace(adjusted[at], holm_p=highest)
    return adjusted


def _standard_error(values: Sequence[float], overlap: float) -> float:
    return float(np.std(values, ddof=1)) * math.sqrt(1 / len(values) + overlap)
