import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from medquorum.ledger.messages import canonical, encode
from tests.ledger import decoders

TARGETS = pytest.mark.parametrize("target", decoders.SAMPLES)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=5)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=5), inner), max_leaves=4
)


@TARGETS
@settings(max_examples=200)
@given(data=st.data())
def test_spliced_bytes_are_handled(target, data):
    sample = data.draw(st.sampled_from(decoders.SAMPLES[target]))
    start = data.draw(st.integers(0, len(sample)))
    target(sample[:start] + data.draw(st.binary(max_size=8)) + sample[start + data.draw(st.integers(0, 8)) :])


def with_one_part_replaced(value, draw):
    if not (value and isinstance(value, list | dict) and draw(st.integers(0, 4))):
        return draw(VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = with_one_part_replaced(value[key], draw)
    return value


@TARGETS
@settings(max_examples=200)
@given(data=st.data())
def test_any_value_in_any_field_is_handled(target, data):
    is_binary = target is decoders.message
    read, write = (msgspec.msgpack.decode, encode) if is_binary else (msgspec.json.decode, canonical)
    sample = read(data.draw(st.sampled_from(decoders.SAMPLES[target])))
    target(write(with_one_part_replaced(sample, data.draw)) + b"\n" * (target is decoders.line))
