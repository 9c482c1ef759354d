import pytest
from hypothesis import given
from hypothesis import strategies as st

from medquorum.ledger.quorum import faults, quorum
from medquorum.ledger.study import ATTEST, MAX_PHASES, Attest, Back, Deadline, Say, Terms, Verdict
from tests.ledger.studies import COMMIT, SUM, Script


@pytest.fixture
def script():
    return Script()


@given(st.integers(1, 1000))
def test_the_quorum_is_the_least_in_which_any_two_share_an_honest_site(sites):
    f, q = faults(sites), quorum(sites)
    assert 3 * f < sites <= 3 * f + 3
    assert 2 * (q - 1) - sites <= f < 2 * q - sites
    assert q <= sites - f


def test_a_phase_closes_when_all_have_spoken(script):
    script.block("abc", Say(1, 0, COMMIT))
    assert script.rules.awaited() == ("commit", ["d"])
    script.block("d", Say(1, 0, COMMIT))
    assert script.rules.phases[COMMIT].closed


def test_it_takes_a_quorum_of_deadlines_to_go_on_without_a_site_which_can_then_return(script):
    script.block("abc", Say(1, 0, COMMIT))
    script.block("ab", Deadline(1, 0, COMMIT))
    script.block("a", Deadline(1, 0, COMMIT))
    assert not script.rules.phases[COMMIT].closed
    script.block("c", Deadline(1, 0, COMMIT))
    assert script.block("d", Say(1, 0, COMMIT)) == ["late"]
    script.block("abc", Say(1, 0, Terms("next")))
    assert script.rules.awaited() is None
    script.block("d", Back(1, 0))
    script.block("abc", Say(1, 0, Terms("last")))
    assert script.rules.awaited() == ("last", ["d"])


def test_no_deadline_closes_a_phase_that_lacks_a_site_it_needs(script):
    terms = Terms("commit", need=3, excused=("a",))
    script.block("abc", Say(1, 0, terms))
    script.block("abc", Deadline(1, 0, terms))
    assert script.rules.awaited() == ("commit", ["d"])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (Say(1, 0, Terms("commit", about="0" * 64)), "spoke twice"),
        (Say(2, 0, COMMIT), "early"),
        (Say(0, 0, COMMIT), "late"),
        (Say(1, 0, ATTEST), "malformed"),
        ({"kind": "say", "step": 1}, "malformed"),
    ],
)
def test_a_rejected_entry_changes_nothing(script, body, reason):
    script.block("a", Say(1, 0, COMMIT))
    before = repr(vars(script.rules))
    assert script.block("a", body) == [reason]
    assert repr(vars(script.rules)) == before


def test_a_verdict_takes_a_quorum_of_matching_attestations(script):
    script.block("a", Attest(1, 0, Verdict("sum", "other")))
    script.block("bc", Attest(1, 0, SUM))
    assert (script.rules.verdicts, script.rules.is_deadlocked) == ({}, False)
    script.block("d", Attest(1, 0, SUM))
    assert (script.rules.verdicts, script.rules.step) == ({1: SUM}, 2)


def test_an_even_split_is_a_deadlock(script):
    script.block("ab", Attest(1, 0, Verdict("sum", "other")))
    script.block("cd", Attest(1, 0, SUM))
    assert script.rules.is_deadlocked


def test_nothing_follows_the_release(script):
    script.block("abcd", Attest(1, 0, Verdict("release", "files", files=(("model", "0" * 64),))))
    assert script.block("a", Say(2, 0, COMMIT)) == ["the study has ended"]


def test_one_site_cannot_open_phases_without_end(script):
    reasons = [script.block("a", Say(1, 0, Terms(str(number)))) for number in range(MAX_PHASES + 1)]
    assert reasons[-2:] == [[None], ["too many entries"]]
