"""The NATS transport alone, with four site processes and local brokers over TLS.

    python benchmarks/blob.py [--replicas 3] [--gigabytes 2.5] [--websocket]

It times the messages of a table round, the blobs of a round with a 45 MB model, and one large blob.
Exits with 1 if a blob does not arrive or a process needs more than 300 MB of extra memory. Linux only.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil

from medquorum.crypto.keys import Identity
from medquorum.runtime.broker import local_brokers
from medquorum.transport.blobs import Blobs
from medquorum.transport.nats import connect

NAMES = ("north", "south", "east", "west")
SLICE = 11_250_000
MEMORY_LIMIT = 300


async def table_round(link, log, inbox):
    for _ in range(8):
        for _ in range(2):
            link.append(0, bytes(1000))
            for _ in NAMES:
                await anext(log)
        for _ in range(2):
            link.send(bytes(200))
            for _ in NAMES[1:]:
                await anext(inbox)


def write_blob(blobs, size):
    block = os.urandom(2**20)
    with blobs.receive() as incoming:
        for start in range(0, size, len(block)):
            incoming.write(block[: size - start])
    return incoming.address


async def obey(brokers, identity, folder, pipe):
    blobs = Blobs(folder)
    async with connect(brokers, identity) as network, network.link("00", blobs, lambda: NAMES) as link:
        log, inbox = link.log(0, 0), link.inbox()
        pipe.send_bytes(b"null")
        while order := msgspec.json.decode(await asyncio.to_thread(pipe.recv_bytes)):
            match order:
                case ["round"]:
                    answer = await asyncio.wait_for(table_round(link, log, inbox), 30)
                case ["write", sizes]:
                    for old in folder.iterdir():
                        blobs.discard(old.name)
                    answer = [write_blob(blobs, size) for size in sizes]
                case ["fetch", wanted]:
                    answer = all(await asyncio.gather(*(link.fetch(*blob) for blob in wanted)))
            pipe.send_bytes(msgspec.json.encode(answer))


def site(brokers, name, secret, folder, pipe):
    asyncio.run(obey(brokers, Identity(name, secret), folder, pipe))


class Bench:
    def __init__(self, pipes, sites, brokers):
        self.pipes, self.sites, self.brokers = pipes, sites, brokers

    def tell(self, orders):
        for pipe, order in zip(self.pipes, orders, strict=True):
            pipe.send_bytes(msgspec.json.encode(order))
        return [msgspec.json.decode(pipe.recv_bytes()) for pipe in self.pipes]

    def clocks(self):
        cpu = [sum(sum(p.cpu_times()[:2]) for p in group) for group in (self.sites, self.brokers)]
        return time.perf_counter(), *cpu

    def timed(self, orders):
        before, answers = self.clocks(), self.tell(orders)
        if False in answers:
            sys.exit("A blob did not arrive.")
        return [after - start for after, start in zip(self.clocks(), before, strict=True)]


def report(what, runs):
    wall, sites, brokers = zip(*runs, strict=True)
    print(
        f"{what}: {statistics.median(wall):.3f} s (median of {len(runs)}); "
        f"mean CPU {statistics.mean(sites):.3f} s in sites, {statistics.mean(brokers):.3f} s in brokers"
    )


def model_round(bench):
    """Each site fetches a slice of every other's vector, then every other's total."""
    held = bench.tell([["write", [SLICE] * 5]] * 4)
    steps = [
        [
            ["fetch", [(held[j][4 if totals else i], SLICE, [NAMES[j]]) for j in range(4) if j != i]]
            for i in range(4)
        ]
        for totals in (False, True)
    ]
    return [sum(both) for both in zip(*map(bench.timed, steps), strict=True)]


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure(bench, size):
    # First, so that no earlier peak hides this one.
    resting = {process: process.memory_info().rss / 1e6 for process in bench.sites + bench.brokers}
    [address], *_ = bench.tell([["write", [size]], *[["write", []]] * 3])
    wanted = [["fetch", [(address, size, NAMES[:1])] if i == 1 else []] for i in range(4)]
    report(f"one blob of {size / 1e9:g} GB", [bench.timed(wanted)])
    extra = [peak_megabytes(process) - before for process, before in resting.items()]
    print(
        f"  extra memory: holder {extra[0]:.0f} MB, asker {extra[1]:.0f} MB, brokers {sum(extra[4:]):.0f} MB"
    )
    os.sync()
    bench.tell([["round"]] * 4)  # Creates the stream.
    report("a table round's messages", [bench.timed([["round"]] * 4) for _ in range(30)])
    report(f"a model round's blobs, {24 * SLICE / 1e6:.0f} MB", [model_round(bench) for _ in range(5)])
    return max(extra) <= MEMORY_LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--replicas", type=int, default=3, choices=(1, 3, 5))
    parser.add_argument("--gigabytes", type=float, default=2.5)
    parser.add_argument("--websocket", action="store_true")
    options = parser.parse_args()
    identities, spawn = [Identity.generate(name) for name in NAMES], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_brokers(
            Path(scratch, "brokers"), [i.card for i in identities], options.replicas, websocket=True
        ) as local,
    ):
        scheme = "wss" if options.websocket else "tls"
        urls = tuple(url for url in local.brokers.urls if url.startswith(scheme))
        brokers, pipes, sites = msgspec.structs.replace(local.brokers, urls=urls), [], []
        for identity in identities:
            ours, theirs = spawn.Pipe()
            arguments = brokers, identity.name, identity.secret, Path(scratch, identity.name), theirs
            process = spawn.Process(target=site, args=arguments, daemon=True)
            process.start()
            theirs.close()
            ours.recv_bytes()
            pipes.append(ours)
            sites.append(psutil.Process(process.pid))
        servers = [psutil.Process(server.process.pid) for server in local.servers.values()]
        within_limit = measure(Bench(pipes, sites, servers), int(options.gigabytes * 1e9))
        for pipe in pipes:
            pipe.send_bytes(b"null")
        for process in multiprocessing.active_children():
            process.join()
    if not within_limit:
        sys.exit(f"A process needed more than {MEMORY_LIMIT} MB of extra memory.")


if __name__ == "__main__":
    main()
