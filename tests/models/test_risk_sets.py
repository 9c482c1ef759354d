"""Efron's likelihood against its definition, written out slowly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

from medquorum.models.families import FAMILIES
from medquorum.models.risk_sets import RiskSets
from medquorum.models.rows import Rows


def by_definition(scores, rows, weights):
    """The loss and the score, with case weights. Tied events share their mean weight."""
    loss, score, risk = 0.0, np.zeros(rows.x.shape[1]), weights * np.exp(scores)
    for time in np.unique(rows.time[rows.y == 1]):
        tied = (rows.time == time) & (rows.y == 1)
        loss -= weights[tied] @ scores[tied]
        score += weights[tied] @ rows.x[tied]
        for place in range(tied.sum()):
            share = risk * ((rows.time >= time) - tied * place / tied.sum())
            loss += weights[tied].mean() * np.log(share.sum())
            score -= weights[tied].mean() * (share @ rows.x) / share.sum()
    return loss, score


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=12))
def test_a_score_residual_is_the_scores_derivative_by_the_rows_weight(records):
    size = len(records)
    time, event = np.array(records, float).reshape(size, 2).T
    rows = Rows(np.random.default_rng(size).normal(size=(size, 2)), event, np.arange(size), time)
    scores = rows.x @ [0.7, -0.4]
    sets = RiskSets(scores, rows)
    assert sets.loss == pytest.approx(by_definition(scores, rows, np.ones(size))[0], abs=1e-12)
    for residual, nudge in zip(sets.score_residuals(rows.x), 1e-5 * np.eye(size), strict=True):
        change = by_definition(scores, rows, 1 + nudge)[1] - by_definition(scores, rows, 1 - nudge)[1]
        np.testing.assert_allclose(residual, change / 2e-5, atol=1e-7)


def test_scores_may_span_more_than_a_float_can():
    rng = np.random.default_rng(0)
    time = np.arange(60.0)
    rows = Rows(rng.normal(size=(60, 1)), 1.0 * (time % 3 > 0), np.arange(60), time)
    scores = -300 * (time // 10) + rng.normal(size=60) - time
    at_risk = np.where(time >= time[rows.y == 1, None], scores, -np.inf)
    sets = RiskSets(scores, rows)
    assert sets.loss == pytest.approx(logsumexp(at_risk, axis=1).sum() - rows.y @ scores)
    np.testing.assert_allclose(sets.expected, softmax(at_risk, axis=1).sum(axis=0), atol=1e-12)
    np.testing.assert_allclose(sets.means(rows.x), (softmax(at_risk, axis=1) @ rows.x)[::-1])


@pytest.mark.parametrize(("name", "outputs"), [("logistic", 3), ("linear", 1), ("poisson", 1), ("cox", 1)])
def test_slopes_are_the_derivative_of_the_loss(name, outputs):
    rng = np.random.default_rng(0)
    rows = Rows(
        np.zeros((20, 0)), rng.integers(outputs + 1, size=20) * 1.0, np.arange(20), rng.random(20).round(1)
    )
    scores, direction = rng.normal(size=(2, 20, outputs))
    up, down = (FAMILIES[name].loss(scores + step * direction, rows)[0] for step in (1e-6, -1e-6))
    assert (FAMILIES[name].loss(scores, rows)[1] * direction).sum() == pytest.approx((up - down) / 2e-6)
