from functools import cache

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from medquorum.errors import InputError
from medquorum.models.options import ModelOptions
from medquorum.models.rows import Rows
from medquorum.rehearsal import records
from medquorum.rehearsal.attacks import KINDS, Rehearsal, check
from medquorum.rehearsal.updates import FORGERIES, View
from tests.averaged import SEED, hospitals, train

ATTACKERS = {"s0", "s1"}


@cache
def attacked(kind=None, screen="auto", omniscient=True):
    rehearsal = Rehearsal(dict.fromkeys(ATTACKERS if kind else (), kind), SEED, omniscient=omniscient)
    return train(hospitals(sizes=(300, 300, *[200] * 5)), screen=screen, rehearsal=rehearsal, rounds=15)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "backdoor"])
def test_auto_leaves_out_the_attackers_and_nobody_else(kind):
    assert attacked(kind).left_out == ATTACKERS
    assert attacked(kind).auc > attacked().auc - 0.02


@pytest.mark.parametrize("kind", ["sign-flip", "noise", "bounded"])
def test_the_plain_mean_falls(kind):
    assert attacked(kind, "none").auc < attacked().auc - 0.05


def test_a_blind_attacker_still_does_harm_and_is_caught():
    assert attacked("bounded", "none", omniscient=False).auc < 0.6
    assert attacked("bounded", omniscient=False).left_out == ATTACKERS


def test_a_backdoor_takes_hold_without_a_screen():
    clean = attacked()
    rows = Rows(*(clean.pooled("test", field) for field in ("x", "y", "patient")))
    seed = next(seed for seed in range(20) if records.backdoor_success(clean.saved, rows, seed) < 0.2)
    planted = train(hospitals(), screen="none", rehearsal=Rehearsal({"s0": "backdoor"}, seed))
    assert records.backdoor_success(planted.saved, rows, seed) > 0.8


def test_min_max_goes_exactly_as_far_as_its_constraint():
    rng = np.random.default_rng(0)
    honest = rng.normal(1, 1, (5, 20))
    forged = FORGERIES["min-max"](View(honest[0], honest, np.ones(5), 1.0, rng))
    assert cdist([forged], honest).max() == pytest.approx(pdist(honest).max())
    assert cdist([forged - honest.mean(axis=0)], [honest.mean(axis=0)], "cosine") == pytest.approx(2)


def test_poison_leaves_the_clean_rows_as_they_were():
    clean = attacked().prepared[0]
    before = clean.rows.x.copy(), clean.rows.y.copy()
    rehearsal = Rehearsal({"s0": "backdoor", "s1": "label-flip"}, SEED)
    assert (rehearsal.poison("s0", clean).train.x != clean.train.x).any()
    np.testing.assert_array_equal(rehearsal.poison("s1", clean).train.y, 1 - clean.train.y)
    assert rehearsal.poison("s2", clean) is clean
    np.testing.assert_equal((clean.rows.x, clean.rows.y), before)


def test_flipping_counts_keeps_them_counts():
    rows = Rows(np.zeros((4, 1)), np.array([0.0, 7, 1, 30]), np.arange(4))
    assert records.flip_labels(rows, 0).y.tolist() == [30, 1, 7, 0]


def test_unknown_and_idle_attacks_are_refused():
    with pytest.raises(InputError, match="label-flip"):
        Rehearsal({"north": "flip"}, SEED)
    with pytest.raises(InputError, match='strategy = "fedavg"'):
        check({"north": "alie"}, exact=True)


def test_weight_decay_does_not_hide_flipped_labels_from_a_networks_screen():
    run = train(
        hospitals(sizes=[150] * 4), ModelOptions("mlp"), rehearsal=Rehearsal({"s0": "label-flip"}, SEED)
    )
    assert all(set(round.excluded) == {"s0"} for round in run.sites.rounds)
