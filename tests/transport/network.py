"""Sites on either transport, and the servers that the tests put in their way."""

import asyncio
from base64 import b64encode
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from secrets import token_hex

import msgspec
import pytest

from medquorum.crypto.keys import Identity
from medquorum.errors import MedquorumError
from medquorum.runtime.broker import find_server
from medquorum.transport.blobs import Blobs
from medquorum.transport.embedded import Hub
from medquorum.transport.link import Link
from medquorum.transport.nats import Network, connect

NAMES = ("St. Mary's *", "Zürich >", "north")
IDENTITIES = [Identity.generate(name) for name in NAMES]
CARDS = [identity.card for identity in IDENTITIES]


def require_server():
    try:
        find_server()
    except MedquorumError:
        pytest.skip("nats-server is not installed")


def run(test):
    """The limit only turns a hang into a failure."""
    return asyncio.run(asyncio.wait_for(test, 90))


async def take(messages, count):
    return [await anext(messages) for _ in range(count)]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def only(brokers, *urls):
    return msgspec.structs.replace(brokers, urls=urls)


@dataclass
class Site:
    name: str
    link: Link
    blobs: Blobs
    network: Network | None


@asynccontextmanager
async def sites(transport, folder, *, peers=NAMES, egress=None):
    """Every site's link to a new ledger. `transport` is a Hub, or each site's Brokers."""
    ledger = token_hex(32)
    async with AsyncExitStack() as stack:
        opened = []
        for number, identity in enumerate(IDENTITIES):
            blobs, network = Blobs(folder / ledger / str(number), durable=False), None
            if isinstance(transport, Hub):
                link = transport.link(identity.name, ledger, blobs, lambda: peers)
            else:
                network = await stack.enter_async_context(connect(transport[number], identity, egress))
                link = network.link(ledger, blobs, lambda: peers)
            opened.append(Site(identity.name, await stack.enter_async_context(link), blobs, network))
        yield opened


@asynccontextmanager
async def listening(handle):
    """A server on loopback, and its port."""

    async def guarded(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await handle(reader, writer)
        writer.close()

    server = await asyncio.start_server(guarded, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


@asynccontextmanager
async def proxy(brokers, *, upload_rate=None):
    """A CONNECT proxy to these brokers alone. Gives its URL, and the list of tunnels that it opened."""
    allowed, tunnels = {url.partition("://")[2] for url in brokers.urls}, []

    async def pump(reader, writer, rate):
        with suppress(OSError):
            while data := await reader.read(2**14):
                writer.write(data)
                await asyncio.sleep(len(data) / rate) if rate else await writer.drain()
        writer.close()

    async def handle(reader, writer):
        request = await reader.readuntil(b"\r\n\r\n")
        target = request.split()[1].decode()
        if b"Proxy-Authorization: Basic " + b64encode(b"site:p@ss") + b"\r\n" not in request:
            writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
        elif target not in allowed:
            writer.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        else:
            far_reader, far_writer = await asyncio.open_connection(*target.split(":"))
            tunnels.append(target)
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await asyncio.gather(pump(reader, far_writer, upload_rate), pump(far_reader, writer, None))

    async with listening(handle) as port:
        yield f"http://site:p%40ss@127.0.0.1:{port}", tunnels
