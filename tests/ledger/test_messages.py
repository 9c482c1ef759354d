from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medquorum.ledger.history import History
from medquorum.ledger.messages import (
    MAX_ATTACHMENT,
    MAX_DEPTH,
    MAX_TEXT,
    Cut,
    Entry,
    Vote,
    decode,
    encode,
    merkle_root,
)
from tests.ledger.club import LEDGER, ClubRules, entry, first_block, identity

# Certificate Transparency's test vectors for the Merkle tree of RFC 6962 and RFC 9162.
INPUTS = ["", "00", "10", "2021", "3031", "40414243", "5051525354555657", "606162636465666768696a6b6c6d6e6f"]
ROOTS = {
    1: "6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d",
    2: "fac54203e7cc696cf0dfcb42c92a1d9dbaf70ad9e621f4bd8d98662f00e3c125",
    3: "aeb6bcfe274b70a14fb067a5e5578264db0fa9b51af5e0ba159158f329e06e77",
    4: "d37ee418976dd95753c1c73862b9398fa2a2cf9b4ff0fdfe8b30cd95209614b7",
    5: "4e3bbb1f7b478dcfe71fb631631519a3bca12c9aefca1612bfce4c13a86264d4",
    6: "76e67dadbcdf1e10e1b74ddc608abd2f98dfb16fbce75277b5232a127f2087ef",
    7: "ddb89be403809e325750d3d263cd78929c2942b7942a34b77e122c9594a74c8c",
    8: "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328",
}


@pytest.mark.parametrize("size", ROOTS)
def test_the_merkle_root_matches_the_published_vectors(size):
    leaves = [sha256(b"\x00" + bytes.fromhex(data)).digest() for data in INPUTS[:size]]
    assert merkle_root(leaves).hex() == ROOTS[size]


@given(st.lists(st.binary(min_size=32, max_size=32), min_size=1, max_size=70))
def test_the_merkle_root_matches_a_tree_built_from_below(leaves):
    level = leaves
    while len(level) > 1:
        pairs = [level[at : at + 2] for at in range(0, len(level), 2)]
        level = [sha256(b"\x01" + b"".join(pair)).digest() if pair[1:] else pair[0] for pair in pairs]
    assert merkle_root(leaves) == level[0]


def test_a_blocks_hash_covers_the_order_of_its_entries_and_their_attachments():
    a, b = entry("a"), entry("b", attachment=b"sealed")
    blocks = [(a, b), (b, a), (a, b, b), (a, entry("b", attachment=b"other"))]
    assert len({first_block(*entries).hash for entries in blocks}) == 4
    assert first_block(a, Entry(b.text, b.signature)).hash == first_block(a, b).hash


def test_a_signature_holds_for_one_ledger_and_one_statement():
    history, block = History(ClubRules("ab")), first_block(entry("a"))
    vote = Vote.sign(identity("a"), LEDGER, "prepare", 0, 1, block.hash)
    assert history.is_authentic(vote)
    assert not history.is_authentic(Vote("a", vote.signature, "commit", 0, 1, block.hash))
    assert not history.is_authentic(Vote("b", vote.signature, "prepare", 0, 1, block.hash))
    assert not history.is_authentic(Cut.sign(identity("a"), "2" * 64, 0))


def with_text(text, attachment=None):
    return encode(["Entry", text, identity("a").sign("entry", text), attachment])


def test_an_entry_has_one_form():
    text = entry("a").text
    assert decode(with_text(text)) == entry("a")
    assert decode(with_text(text.replace(b":", b": "))) is None
    assert decode(with_text(text.replace(b'"seq":1', b'"seq":2,"seq":1'))) is None


@pytest.mark.parametrize(("depth", "is_read"), [(MAX_DEPTH - 1, True), (MAX_DEPTH, False), (10**5, False)])
def test_whether_a_nested_entry_is_read_does_not_depend_on_the_stack(depth, is_read):
    text = entry("a").text.replace(b'"say":1', b'"say":' + b"[" * depth + b"]" * depth)
    assert (decode(with_text(text)) is not None) == is_read


def test_an_oversized_entry_is_neither_signed_nor_read():
    for body, attachment in [({"say": "x" * MAX_TEXT}, None), (None, bytes(MAX_ATTACHMENT + 1))]:
        with pytest.raises(ValueError, match="too large"):
            entry("a", body=body, attachment=attachment)
    assert decode(with_text(entry("a").text.replace(b"say", b"x" * MAX_TEXT))) is None
