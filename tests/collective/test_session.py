"""The collectives against plain arithmetic, and what they refuse."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from medquorum.collective import session
from medquorum.collective.weights import shares
from medquorum.errors import InputError, Paused, StudyStopped
from tests.collective.harness import NAMES, WAITING, assert_mean_of, averaging, run, updates_of

protections = st.sampled_from(["masked", "open"])
seeds = st.integers(0, 2**32)
shapes = st.lists(st.lists(st.integers(0, 4), max_size=2).map(tuple), max_size=3)


@settings(max_examples=30)
@given(st.integers(3, 8), shapes, st.integers(-30, 43), protections, st.booleans(), seeds)
@example(3, [], 0, "masked", False, 0)
@example(3, [(0,)], 0, "masked", False, 0)
@example(1, [()], 0, "open", False, 0)
@example(2, [(0,), (1,)], 43, "open", True, 0)
@example(4, [(20_000,)], 0, "masked", False, 0)  # Sliced at the real thresholds.
def test_sum_is_the_exact_sum(count, shapes, magnitude, protection, sliced, seed):
    random = np.random.default_rng(seed)
    values = {
        site: [
            random.normal(size=shape) * 10.0 ** (magnitude - random.integers(20, size=shape))
            for shape in shapes
        ]
        for site in NAMES[:count]
    }
    ended = run(lambda sites: sites.sum(values[sites.name], "t"), count, protection=protection, sliced=sliced)
    totals = ended.agreed()
    assert [total.shape for total in totals] == shapes
    for total, *parts in zip(totals, *values.values(), strict=True):
        exact = [float(sum(map(Fraction, each))) for each in zip(*map(np.ravel, parts), strict=True)]
        np.testing.assert_allclose(total.ravel(), exact, rtol=2**-51, atol=count * 2.0**-97)


def test_huge_values_cancel_and_leave_the_small_one():
    values = {"a": 2.0**147, "b": 3e-9, "c": -(2.0**147)}
    assert run(lambda sites: sites.sum([values[sites.name]], "t"), 3).agreed()[0] == 3e-9


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 50) | st.integers(1, 10**6), min_size=3, max_size=8),
    st.sampled_from([0, 1, 2, 33, 1024, 1025, 40_000]),
    st.integers(-8, 8),
    protections,
    st.sampled_from(["none", "norm"]),
    st.booleans(),
    seeds,
)
@example([5, 5, 5], 0, 0, "masked", "norm", False, 0)
@example([5, 5, 5], 0, 0, "open", "norm", False, 0)
@example([1, 9, 10**6, 4], 1, 8, "masked", "norm", True, 0)
@example([7, 8, 9, 10], 300_000, 0, "masked", "norm", False, 0)  # Sliced at the real thresholds.
def test_average_is_the_weighted_mean(counts, size, magnitude, protection, screen, sliced, seed):
    count, bound = len(counts), 10.0**magnitude
    patients = dict(zip(NAMES, counts, strict=False))
    updates = {s: u * bound / max(np.linalg.norm(u), 1) for s, u in updates_of(count, size, seed).items()}
    program = averaging(updates, patients=patients, bound=bound)
    ended = run(program, count, protection=protection, screen=screen, sliced=sliced)
    weights = counts if screen == "none" else list(shares(patients, (count - 1) // 3).values())
    expected = np.average(list(updates.values()), axis=0, weights=weights) if size else []
    np.testing.assert_allclose(ended.agreed()[0], expected, rtol=0, atol=3e-7 * bound)
    assert [(r.accepted, r.unverified) for r in ended.rounds()] == [(list(updates), False)]


@pytest.mark.parametrize("protection", ["masked", "open"])
@pytest.mark.parametrize("huge", [np.float32(1e19), np.float64(1e150)])
def test_no_update_however_long_wraps_the_ring(protection, huge):
    updates = dict.fromkeys("abcd", np.array([huge, 0], huge.dtype))
    (mean,) = run(averaging(updates, bound=1.0), protection=protection, screen="none").agreed()
    assert mean.tolist() == pytest.approx([16, 0])


@settings(max_examples=12)
@given(st.integers(3, 7), st.lists(st.floats(-1e300, 1e300), max_size=5), protections, st.booleans())
def test_agree_gives_everyone_the_bytes_of_one_site(count, value, protection, sliced):
    mine = {site: np.array(value) * (1 + 1e-13 * at) for at, site in enumerate(NAMES[:count])}
    ended = run(lambda sites: sites.agree(mine[sites.name], "t"), count, protection=protection, sliced=sliced)
    assert ended.agreed().tobytes() in {each.tobytes() for each in mine.values()}


@pytest.mark.parametrize("odd", "abcd")
def test_a_site_that_computed_another_value_stops_and_is_not_followed(odd):
    ended = run(lambda sites: sites.agree(np.array([2.0 if sites.name == odd else 1.0]), "t"))
    assert ended.agreed(without=odd) == [1]
    assert f"{odd} computed another value" in str(ended.results[odd])


def test_an_even_split_stops_the_study():
    ended = run(lambda sites: sites.agree(np.array([float(sites.name in "ab")]), "t"))
    assert "different results" in str(ended.agreed())


@pytest.mark.parametrize("sliced", [False, True])
def test_gather_shows_each_value(sliced):
    ended = run(lambda sites: sites.gather([sites.name], list[str], "t"), sliced=sliced)
    assert ended.agreed() == {site: [site] for site in "abcd"}


def test_gather_names_a_site_whose_value_cannot_be_read():
    error = run(lambda sites: sites.gather("x" if sites.name == "c" else 1, int, "t")).agreed()
    assert isinstance(error, StudyStopped) and "what c sent" in str(error)


@pytest.mark.parametrize(("count", "protection"), [(3, "masked"), (4, "masked"), (8, "masked"), (4, "open")])
def test_the_opened_inner_products_are_the_plain_ones(count, protection):
    updates = updates_of(count, 30)
    patients = {site: 10 + at for at, site in enumerate(updates)}
    ended = run(averaging(updates, patients=patients), count, protection=protection)
    rows = np.array(list(updates.values()))
    np.testing.assert_allclose(
        np.frombuffer(ended.steps["a"][1][1].screened.gram), (rows @ rows.T).ravel(), atol=1e-5
    )


@pytest.mark.parametrize("protection", ["masked", "open"])
@pytest.mark.parametrize("size", [6, 2000])
def test_a_flagged_site_is_left_out_of_later_sums(protection, size):
    steps = {
        site: 20 * update * (-1 if site == "c" else 1) for site, update in updates_of(4, size, 1).items()
    }

    async def program(sites):
        sites.leave_out(await sites.screen(steps[sites.name], "first step"))
        return sites.names, await sites.sum([np.nan if sites.name == "c" else 1], "t")

    assert run(program, protection=protection).agreed() == (("a", "b", "d"), (3,))


def test_a_site_without_patients_sits_out_and_still_gets_the_mean():
    updates = updates_of(4, 5)
    ended = run(averaging(updates, patients={"a": 9, "b": 0, "c": 9, "d": 9}))
    assert_mean_of(ended.agreed()[0], updates, "acd")
    assert "too few patients" in ended.rounds()[0].excluded["b"]


@pytest.mark.parametrize("count", [1, 2])
def test_masking_is_refused_where_a_sum_hides_nothing(count):
    assert isinstance(run(lambda sites: sites.sum([1], "t"), count).agreed(), InputError)


def test_averaging_is_refused_when_too_few_have_patients():
    error = run(averaging(updates_of(4, 5), patients={"a": 9, "b": 0, "c": 0, "d": 9})).agreed()
    assert isinstance(error, StudyStopped) and "only 2 sites" in str(error)


@pytest.mark.parametrize(("count", "spare"), [(3, 0), (4, 1), (7, 2)])
def test_no_more_sites_can_be_left_out_than_can_be_spared(count, spare):
    async def program(sites):
        sites.leave_out(dict.fromkeys(NAMES[:spare], "why"))
        (total,) = await sites.sum([1], "t")
        with pytest.raises(StudyStopped, match="never opened over fewer"):
            sites.leave_out({NAMES[spare]: "why"})
        return total

    assert run(program, count).agreed() == count - spare


def test_sizes_past_the_limits_are_refused():
    too_many = np.broadcast_to(0.0, session.MAX_EXACT + 1)
    assert isinstance(run(lambda sites: sites.sum([too_many], "t")).agreed(), InputError)
    assert isinstance(run(lambda sites: sites.start_averaging(9, 2**28, 1)).agreed(), InputError)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 2.0**148])
def test_what_cannot_be_summed_stops_at_the_site_that_made_it(value):
    ended = run(lambda sites: sites.sum([value if sites.name == "b" else 1], "t"))
    assert isinstance(ended.results["b"], StudyStopped)
    assert ended.agreed(without="b") == WAITING


@pytest.mark.parametrize("protection", ["masked", "open"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_update_with_nan_is_left_out(protection, value):
    updates = updates_of(4, 5)
    updates["b"][2] = value
    ended = run(averaging(updates), protection=protection)
    assert_mean_of(ended.agreed()[0], updates, "acd")
    assert ended.rounds()[0].excluded == {"b": "its update held NaN or infinity"}


def failing_in(rounds, total):
    """Two of four sites have nothing to send in these rounds."""

    async def program(sites):
        await sites.start_averaging(9, 1, 2.0)
        values = [np.nan if each in rounds and sites.name in "ab" else 1 for each in range(1, total + 1)]
        return [await sites.average(lambda value=value: np.array([value], float)) is None for value in values]

    return program


def test_three_skips_in_a_row_pause_the_study():
    assert run(failing_in({1, 2, 4, 5}, 5)).agreed() == [True, True, False, True, True]
    error = run(failing_in({2, 3, 4}, 5)).agreed()
    assert isinstance(error, Paused)
    assert "round 4: it was skipped 3 times in a row" in str(error) and "a: its update held NaN" in str(error)


def test_a_paused_study_goes_on_once_all_agree():
    asked = []

    async def consent(step, problem):
        asked.append(step)

    ended = run(failing_in({1, 2, 3, 4}, 5), consent=consent)
    assert ended.agreed() == [True, True, True, True, False]
    assert asked == [5] * 4


def test_a_quorum_cannot_end_a_pause():
    asked = []

    async def all_but_one(step, problem):
        asked.append(step)
        if len(asked) == 4:
            raise Paused(problem)

    results = run(failing_in({1, 2, 3}, 4), consent=all_but_one).results
    assert list(results.values()).count(WAITING) == 3
