import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from medquorum.report.paired import difference, estimate, with_holm


def pairs(seed, count=8):
    return (np.random.default_rng(seed).normal(0.8, 0.02, (count, 2)) + np.array([0.02, 0])).round(5)


def test_the_tests_are_scipys_and_with_a_fixed_test_set_so_is_the_interval():
    found, t = difference("a", "b", pairs(0), overlap=0), stats.ttest_rel(*pairs(0).T)
    assert [found.t_p, found.corrected_p] == pytest.approx([t.pvalue] * 2)
    assert found.wilcoxon_p == pytest.approx(stats.wilcoxon(*pairs(0).T).pvalue)
    assert (found.estimate.low, found.estimate.high) == pytest.approx(t.confidence_interval())


def test_the_correction_keeps_overlapping_splits_from_finding_what_is_not_there():
    """Two equally good models, scored on twenty random quarters of the same 200 patients."""
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        gain = rng.normal(size=200)
        scores = [(rng.permutation(gain)[:50].mean(), 0.0) for _ in range(20)]
        found.append(difference("a", "b", scores, overlap=50 / 150))
    assert np.mean([each.t_p < 0.05 for each in found]) > 0.3
    assert 0.01 < np.mean([each.corrected_p < 0.05 for each in found]) < 0.09


def test_holms_adjustment_is_that_of_statsmodels_and_passes_over_untested_differences():
    tested = [difference("a", "b", pairs(seed), 0.25) for seed in range(6)]
    same, *adjusted = with_holm([difference("a", "b", [(0.8, 0.8), (0.7, 0.7)], 0.25), *tested])
    assert same.holm_p is None
    expected = multipletests([each.corrected_p for each in tested], method="holm")[1]
    assert [each.holm_p for each in adjusted] == pytest.approx(expected)


@pytest.mark.parametrize("values", [[(0.9, 0.8)], [(0.9, 0.8)] * 5, [(0.9, 0.9 + 1e-8), (0.8, 0.8 - 1e-8)]])
def test_one_repeat_equal_repeats_and_rounding_give_no_test(values):
    found = difference("a", "b", values, 0)
    assert (found.t_p, found.wilcoxon_p, found.corrected_p, found.estimate.low) == (None,) * 4
    assert estimate([0.1] * 3, 0.25).low is None
