"""What the ledger may expect of any transport."""

import asyncio
import os

import pytest

from medquorum.transport.embedded import Hub
from medquorum.transport.link import MAX_MESSAGE
from tests.transport.network import NAMES, only, run, sites, take


@pytest.fixture(params=["embedded", "tls", "wss"])
def transport(request):
    if request.param == "embedded":
        return Hub()
    brokers = request.getfixturevalue("single")
    return [only(brokers, *(url for url in brokers.urls if url.startswith(request.param)))] * 3


def test_all_read_one_log_that_keeps_each_sites_order(transport, tmp_path):
    async def test():
        async with sites(transport, tmp_path) as everyone:
            for count in range(100):
                for author, site in enumerate(everyone):
                    site.link.append(0, bytes([author, count]))
                await asyncio.sleep(0)
            return await asyncio.gather(*(take(site.link.log(0, 0), 300) for site in everyone))

    first, *others = run(test())
    assert others == [first, first]
    assert [position for position, _ in first] == list(range(1, 301))
    for author in range(3):
        assert [message[1] for _, message in first if message[0] == author] == list(range(100))


def test_a_log_is_read_from_beyond_a_position(transport, tmp_path):
    async def test():
        async with sites(transport, tmp_path) as (a, b, _):
            for message in b"1", b"2", b"":
                a.link.append(0, message)
            assert await take(b.link.log(0, 1), 2) == [(2, b"2"), (3, b"")]

    run(test())


def test_epochs_and_ledgers_are_apart(transport, tmp_path):
    async def test():
        async with sites(transport, tmp_path) as (a, b, _), sites(transport, tmp_path) as (other, _, _):
            other.link.append(1, b"other ledger")
            other.link.send(b"other ledger")
            assert await anext(other.link.log(1, 0)) == (1, b"other ledger")
            a.link.append(0, b"old")
            a.link.append(1, b"new")
            a.link.send(b"ours")
            await a.link.drop_log(0)
            assert await anext(b.link.log(1, 0)) == (1, b"new")
            assert await anext(b.link.inbox()) == b"ours"
            assert not await b.link.fetch(other.blobs.put(b"theirs"), 6, [other.name])

    run(test())


def test_a_dropped_log_is_gone(transport, tmp_path):
    async def test():
        async with sites(transport, tmp_path) as (a, b, _):
            a.link.append(0, b"before")
            await anext(a.link.log(0, 0))
            await a.link.drop_log(0)
            b.link.append(0, b"after")
            assert await anext(b.link.log(0, 0)) == (1, b"after")

    run(test())


def test_messages_reach_one_site_or_all_the_others(transport, tmp_path):
    async def test():
        async with sites(transport, tmp_path) as (a, b, c):
            a.link.send(b"for b", b.name)
            a.link.send(b"for nobody", "unknown")
            a.link.send(b"for all")
            assert await take(b.link.inbox(), 2) == [b"for b", b"for all"]
            assert await anext(c.link.inbox()) == b"for all"
            c.link.send(b"for a", a.name)
            assert await anext(a.link.inbox()) == b"for a"

    run(test())


def test_the_largest_message_is_carried_and_a_larger_one_dropped(transport, tmp_path):
    largest = os.urandom(MAX_MESSAGE)

    async def test():
        async with sites(transport, tmp_path) as (a, b, c):
            live = asyncio.ensure_future(anext(b.link.log(0, 0)))
            for message in largest + b"!", largest:
                a.link.append(0, message)
                a.link.send(message, b.name)
            return await live, await anext(c.link.log(0, 0)), await anext(b.link.inbox())

    same = run(test()) == ((1, largest), (1, largest), largest)
    assert same


@pytest.mark.parametrize("size", [0, 1, 2**15, 3_000_001])
def test_a_blob_comes_from_the_first_holder_that_has_it(transport, tmp_path, size):
    data = os.urandom(size)

    async def test():
        async with sites(transport, tmp_path) as (a, b, c):
            address = a.blobs.put(data)
            assert await c.link.fetch(address, size, ["absent", c.name, b.name, a.name])
            assert await b.link.fetch(address, size + 10**7, [c.name])
            assert b.blobs.get(address) == data

    run(test())


def test_a_blob_that_is_too_large_unknown_or_not_ours_is_refused(transport, tmp_path):
    async def test():
        async with sites(transport, tmp_path, peers=NAMES[:2]) as (a, b, outsider):
            address = a.blobs.put(bytes(100))
            assert not await outsider.link.fetch(address, 100, [a.name])
            assert not await b.link.fetch(address, 99, [a.name])
            assert not await b.link.fetch("0" * 64, 100, [a.name])
            assert not await b.link.fetch("../x", 100, [a.name])
            assert [*b.blobs.folder.iterdir(), *outsider.blobs.folder.iterdir()] == []
            assert await b.link.fetch(address, 100, [a.name])

    run(test())
