"""The field, against Python's integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medquorum.crypto import field

P = 2**127 - 1
raw = st.integers(0, 2**128 - 1) | st.sampled_from([0, 1, P - 1, P, P + 1, 2 * P, 2**128 - 1, 2**112 - 1])


def elements(matrix):
    """Unreduced, as another site might send them."""
    data = b"".join(value.to_bytes(16, "little") for value in matrix.ravel())
    return field.from_bytes(data, *matrix.shape)


def matrices(rows, columns):
    values = st.lists(raw, min_size=rows * columns, max_size=rows * columns)
    return values.map(lambda each: np.array(each, object).reshape(rows, columns))


@given(st.lists(st.integers(-(P // 2), P // 2)))
def test_signed_integers_come_back(values):
    assert field.to_ints(field.from_ints(values, len(values))) == values


@given(matrices(2, 3), matrices(2, 3), matrices(3, 2))
def test_sums_and_products_are_the_reduced_ones(left, other, right):
    assert np.array_equal(field.add(elements(left), elements(other)), elements((left + other) % P))
    assert np.array_equal(field.matmul(elements(left), elements(right)), elements(left @ right % P))
    assert np.array_equal(field.inner_products(elements(left)), elements(left @ left.T % P))


def test_the_longest_product_of_the_largest_limbs_is_exact_and_a_longer_one_refused():
    row = np.full((1, 2**16 + 1, 8), 0xFFFF, np.uint16)
    longest, expected = row[:, 1:], [2**16 * (2**128 - 1) ** 2 % P]
    assert field.to_ints(field.inner_products(longest)) == expected
    assert field.to_ints(field.matmul(longest, longest.transpose(1, 0, 2))) == expected
    with pytest.raises(ValueError, match="too long"):
        field.inner_products(row)
    with pytest.raises(ValueError, match="too long"):
        field.matmul(row, row.transpose(1, 0, 2))


def test_random_elements_repeat_only_under_one_key():
    draws = [field.random(2, key=key).tobytes() for key in (None, None, b"a" * 32, b"b" * 32, b"b" * 32)]
    assert len(set(draws)) == 4 and draws[3] == draws[4]
