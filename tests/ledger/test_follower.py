import sqlite3

import msgspec
import pytest

from medquorum.ledger.follower import HEARTBEAT, STALL
from medquorum.ledger.messages import (
    MAX_ATTACHMENT,
    Block,
    Certified,
    Cut,
    Entry,
    Finals,
    Status,
    Vote,
    encode,
)
from medquorum.transport.link import MAX_MESSAGE
from tests.ledger.club import LEDGER, Club, certified, entry, finals, first_block, identity, vote

ONE, OTHER = first_block(entry("b")), first_block(entry("c"))


def show(site, block):
    """Put the block in the site's log."""
    cut = Cut.sign(identity("b"), LEDGER, site.epoch)
    for position, message in enumerate([*block.entries, cut], 1):
        site.read(position, encode(message))


def begin(site, epoch):
    for name in "bc":
        site.hear(encode(Status.sign(identity(name), LEDGER, 0, epoch, False)))
    assert site.epoch == epoch


def votes_of(club):
    return {(each.stage, each.epoch, each.hash) for each in club.sent_by("a", Vote)}


@pytest.fixture
def alone():
    return Club("abcd", running="a")


@pytest.mark.parametrize(
    "data",
    [
        encode(entry("z")),
        encode(entry("b", ledger="2" * 64)),
        encode(msgspec.structs.replace(entry("b", 2), signature=entry("b", 1).signature)),
        encode(msgspec.structs.replace(entry("b", attachment=b"sealed"), attachment=None)),
        encode(entry("b", attachment=b"sealed")).replace(b"sealed", b"forged"),
        encode(entry("b"))[:-1],
        encode(entry("b")) + bytes(MAX_MESSAGE),
        b"",
    ],
    ids=["non-member", "foreign", "forged", "stripped", "swapped", "cut short", "oversized", "empty"],
)
def test_it_refuses_an_entry_and_keeps_running(data):
    club = Club("abcd")
    club.logs[0].append(data)
    club["a"].hear(data)
    club.run(HEARTBEAT)
    club["a"].submit("x", {"say": "x"})
    club.run()
    assert club.said() == ["x"]


def test_a_replayed_entry_counts_once_in_any_epoch():
    club = Club("abcd")
    club["a"].submit("x", {"say": "x"})
    club.logs[0] *= 2
    club.run()
    club.logs[1] = club.logs[0] * 2
    for site in club.sites.values():
        site.move()
    club.run(HEARTBEAT)
    assert (club.said(), club["a"].epoch, club["a"].history.height) == (["x"], 1, 1)


def test_an_overtaken_entry_is_numbered_again_and_its_first_copy_never_counts():
    club = Club("abcd")
    club["a"].submit("first", {"say": "first"})
    lost = club.logs[0].pop()
    club["a"].submit("second", {"say": "second"})
    club.run()
    club.logs[0].append(lost)
    club.run(HEARTBEAT)
    assert club.said() == ["second", "first"]


def test_a_wiped_log_leads_to_a_new_epoch_even_after_restarts_at_stale_cursors():
    club = Club("abcd")
    for number in range(20):
        club["a"].submit("x", {"say": number})
        club.run()
    club.logs.clear()
    for name in "abcd":
        club.start(name)
    club["a"].submit("x", {"say": 20})
    club.run(3 * STALL)
    assert (club.said(), club["a"].epoch) == (list(range(21)), 1)


def test_the_largest_blocks_fit_a_message_and_reach_a_site_that_has_no_log():
    club = Club("abcd", running="abc")
    for number in range(6):
        club["a"].submit(str(number), {"say": number, "pad": "x" * 250_000}, bytes([number]) * MAX_ATTACHMENT)
    club.run()
    club.logs.clear()
    club.start("d")
    club.run()
    assert club.said() == list(range(6))
    assert all(each.is_whole for final in club.stores["d"].finals() for each in final.block.entries)


def test_a_large_entry_is_not_sent_again_at_every_tick(alone):
    alone.drops = lambda *message: True
    alone["a"].submit("x", {"say": "x"})
    alone.run(2 * HEARTBEAT)
    assert len(alone.sent_by("a", Entry)) == 5


def test_after_a_restart_it_prepares_no_second_block(alone):
    show(alone["a"], ONE)
    show(alone.start("a"), OTHER)
    assert votes_of(alone) == {("prepare", 0, ONE.hash)}


def test_a_lock_outlasts_restart_and_epoch_and_yields_only_to_a_later_quorum(alone):
    begin(alone["a"], 1)
    alone["a"].hear(encode(certified(ONE, "prepare", "bcd", epoch=1)))
    site = alone.start("a")
    site.hear(encode(certified(OTHER, "prepare", "bcd", epoch=0)))
    begin(site, 2)
    show(site, OTHER)
    assert votes_of(alone) == {("prepare", 1, ONE.hash), ("commit", 1, ONE.hash), ("prepare", 2, ONE.hash)}
    site.hear(encode(certified(OTHER, "prepare", "bcd", epoch=2)))
    assert ("commit", 2, OTHER.hash) in votes_of(alone)


@pytest.mark.parametrize(
    "final",
    [
        certified(ONE, "commit", "bc"),
        certified(ONE, "commit", "bcc"),
        certified(ONE, "commit", "bcz"),
        certified(ONE, "prepare", "bcd"),
        certified(Block(1, "2" * 64, ONE.entries), "commit", "bcd"),
        certified(Block(2, LEDGER, ONE.entries), "commit", "bcd"),
        Certified(OTHER, certified(ONE, "commit", "bcd").votes),
        Certified(ONE, (*certified(ONE, "commit", "bc").votes, vote("d", "commit", ONE, epoch=1))),
    ],
    ids=["too few", "repeated", "non-member", "prepared", "other chain", "gap", "other block", "two epochs"],
)
def test_a_block_without_a_true_quorum_is_not_final(alone, final):
    alone["a"].hear(finals(final))
    assert alone["a"].history.height == 0
    alone["a"].hear(finals(certified(ONE, "commit", "bcd")))
    assert alone["a"].history.head == ONE.hash


def test_a_broker_cannot_strip_the_attachments_from_a_final_block(alone):
    whole = entry("b", attachment=b"sealed")
    sent, stripped = (
        certified(first_block(e), "commit", "bcd") for e in (whole, Entry(whole.text, whole.signature))
    )
    alone["a"].hear(
        encode(msgspec.structs.replace(Finals.sign(identity("b"), LEDGER, (sent,)), blocks=(stripped,)))
    )
    assert alone["a"].history.height == 0
    alone["a"].hear(encode(Finals.sign(identity("b"), LEDGER, (stripped,))))
    assert alone["a"].history.height == 1


def test_two_votes_in_one_place_are_kept_as_proof(alone):
    votes = vote("b", "prepare", ONE), vote("b", "prepare", OTHER)
    for each in votes:
        alone["a"].hear(encode(each))
    assert alone.start("a").voter.proofs == {"b": votes}


def test_one_site_cannot_drag_the_others_to_a_far_epoch():
    club = Club("abcd", running="abc")
    for site in club.sites.values():
        site.hear(encode(Status.sign(identity("d"), LEDGER, 2**53, 2**53, True)))
    club.run(2 * STALL)
    club["a"].submit("x", {"say": "x"})
    club.run()
    assert (club.said(), club["a"].epoch) == (["x"], 1)


@pytest.mark.parametrize(
    "write",
    [lambda site: show(site, ONE), lambda site: site.submit("x", {"say": "x"})],
    ids=["vote", "entry"],
)
def test_what_a_full_disk_did_not_take_is_never_sent(alone, write):
    alone.stores["a"]._db.execute("PRAGMA query_only = ON")
    with pytest.raises(sqlite3.OperationalError):
        write(alone["a"])
    with pytest.raises(sqlite3.OperationalError):
        alone.run(HEARTBEAT)
    assert alone.sent_by("a", Vote | Entry) == []
