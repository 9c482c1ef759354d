"""Secret sharing, against Lagrange's formula in Python's integers."""

from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medquorum.crypto import field, shamir

P = 2**127 - 1
secrets = st.lists(st.integers(-(P // 2), P // 2), min_size=1, max_size=3)
holders = st.lists(st.integers(1, 128), min_size=3, max_size=9, unique=True).map(tuple)


def at_zero(xs, ys):
    pairs = zip(xs, ys, strict=True)
    return sum(y * prod(o * pow(o - x, -1, P) for o in xs if o != x) for x, y in pairs) % P


@given(secrets, holders, st.data())
def test_it_takes_one_share_more_than_the_degree(values, xs, data):
    degree = data.draw(st.integers(1, len(xs) - 1))
    shares = shamir.deal(field.from_ints(values, len(values)), xs, degree)
    for column, value in enumerate(values):
        ys = field.to_ints(shares[:, column])
        assert at_zero(xs[-degree - 1 :], ys[-degree - 1 :]) == value % P
        assert at_zero(xs[:degree], ys[:degree]) != value % P
    with pytest.raises(ValueError, match="shares are needed"):
        shamir.recover(shares[:degree], xs[:degree], degree)


@given(st.lists(st.integers(0, P // 2), min_size=1, max_size=2), holders, st.data())
def test_recovery_gives_the_constant_term_and_notices_any_one_false_share(coefficients, xs, data):
    false = data.draw(st.sampled_from(xs))
    ys = [sum(c * x**k for k, c in enumerate(coefficients)) for x in xs]
    pairs = [value for x, y in zip(xs, ys, strict=True) for value in (y, y + (x == false))]
    recovered, consistent = shamir.recover(field.from_ints(pairs, len(xs), 2), xs, len(coefficients) - 1)
    assert field.to_ints(recovered)[0] == coefficients[0] and consistent == [True, False]


def test_every_dealing_and_every_secret_has_its_own_polynomial():
    dealings = [shamir.deal(field.from_ints([5, 5], 2), (1, 2, 3), 1) for _ in range(2)]
    assert len({share for dealing in dealings for share in field.to_ints(dealing)}) == 12
