"""Runs studies among four real site services on three real brokers, and breaks things while they run.

    python -m benchmarks.chaos [--runs 100] [--first 0] [--jobs 2]

A seed picks the study, one to three faults, their victims and lengths, and the step of the study after
which each lands. A run passes if every fault landed before any site had finished, every site's own export
verifies with the same head, and the coefficients are those of the same study simulated in one process (in
which, for averaging with a short deadline, the same sites miss the same rounds).

A full disk is a small tmpfs where this user may mount one, and otherwise a limit on the size of files.
"""

import argparse
import json
import math
import random
import resource
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from tests.consortium.hospitals import EXACT, NAMES, Hospital, averaging, estimates, founded, until

WHOLE = f"{EXACT}test_fraction = 0\n"
"""Scoring held-out patients would double a run's cost, with more steps of the same kinds."""
STUDIES = {
    "exact": WHOLE,
    "averaging": averaging(5).replace(EXACT, WHOLE),
    "averaging, short deadline": averaging(5, deadline=3).replace(EXACT, WHOLE),
}
EXACT_STEPS, AVERAGING_STEPS = (1, 17), (8, 11)
"""When faults land: anywhere in an exact fit, and in averaging's rounds. Several steps follow."""
FIRST_STEP = "column names and types"
BATCH = 5
"""Runs that share a consortium, and so inherit its scars."""
MOVING = threading.Event()
"""Whether the sites' lines pass anything."""
MOVING.set()


class Line(socketserver.ThreadingTCPServer):
    """A site's only way to these brokers: a proxy that, while cut, passes nothing and closes nothing."""

    daemon_threads = True

    def __init__(self, brokers):
        super().__init__(("127.0.0.1", 0), None)
        self.ports, self.whole = {int(url.rpartition(":")[2]) for url in brokers.urls}, threading.Event()
        self.whole.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, near, _):
        with suppress(OSError, IndexError):
            port = int(near.recv(4096).split()[1].rpartition(b":")[2])
            self.whole.wait()
            if port not in self.ports:
                return
            with socket.create_connection(("127.0.0.1", port)) as far:
                for end in near, far:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                while True:
                    for end in select.select([near, far], [], [])[0]:
                        self.whole.wait()
                        MOVING.wait()
                        if not (data := end.recv(2**18)):
                            return
                        (far if end is near else near).sendall(data)


@contextmanager
def stopped(stop, start, victims):
    for victim in victims:
        stop(victim)
    try:
        yield
    finally:
        for victim in victims:
            start(victim)


def kill_sites(consortium, chance):
    victims = chance.sample(consortium.hospitals, chance.choice([1, 1, 2, 4]))
    return stopped(Hospital.stop, Hospital.start, victims)


def partition_sites(consortium, chance):
    victims = [each.line_out.whole for each in chance.sample(consortium.hospitals, chance.choice([1, 2]))]
    return stopped(threading.Event.clear, threading.Event.set, victims)


def kill_brokers(consortium, chance):
    brokers = consortium.brokers
    return stopped(brokers.kill, brokers.restart, chance.sample(range(3), chance.choice([1, 1, 2, 3])))


def partition_broker(consortium, chance):
    freeze = consortium.brokers.freeze
    return stopped(freeze, lambda index: freeze(index, False), [chance.choice([0, 0, 1, 2])])


def wipe_brokers(consortium, chance):
    brokers = consortium.brokers
    return stopped(brokers.wipe, brokers.restart, chance.sample(range(3), chance.choice([1, 1, 3])))


@contextmanager
def fill_disk(consortium, chance):
    victim = chance.choice(consortium.hospitals)
    filler, process = victim.home.folder / "filler", victim.process

    def limit(size):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def fill():
        # The site frees blocks as it goes, so they are taken as they come.
        with filler.open("wb", buffering=0) as file:
            while not over.is_set():
                try:
                    file.write(bytes(2**20))
                except OSError:
                    full.set()
                    over.wait(0.01)

    if not victim.home.folder.is_mount():
        with stopped(limit, lambda _: limit(resource.RLIM_INFINITY), [0]):
            yield
        return
    over, full = threading.Event(), threading.Event()
    filling = threading.Thread(target=fill)
    filling.start()
    try:
        full.wait()
        yield
    finally:
        over.set()
        filling.join()
        filler.unlink()


# A run has at most one fault of each group, so that none undoes another.
GROUPS = ((kill_sites, fill_disk), (kill_brokers, wipe_brokers, partition_broker), (partition_sites,))


def torment(consortium, cases, chance, tally, logs, window):
    kinds = [chance.choice(group) for group in chance.sample(GROUPS, chance.choice([1, 2, 2, 3]))]
    due = [(chance.randint(*window), chance.uniform(0.5, 9), kind) for kind in kinds]
    due.sort(key=lambda fault: fault[0])
    healing = []

    def steps():
        """A site logs each step, from the first again when it restarts."""
        return max(
            log.rpartition(FIRST_STEP)[2].count(cases[0].short) + 1 if FIRST_STEP in log else 0
            for log in logs()
        )

    def advance():
        while due and steps() >= due[0][0]:
            _, seconds, kind = due.pop(0)
            fault = everything.enter_context(ExitStack())
            fault.enter_context(kind(consortium, chance))
            assert not any(case.is_finished for case in cases), "a fault came after the study's end"
            healing.append((time.monotonic() + seconds, fault))
            tally[kind.__name__.replace("_", " ")] += 1
        for end, fault in list(healing):
            if time.monotonic() > end:
                # Starting a broker takes a while, in which the study could slip past the next fault.
                with stopped(threading.Event.clear, threading.Event.set, [MOVING] if due else []):
                    fault.close()
                healing.remove((end, fault))
        return not due and not healing

    with ExitStack() as everything:
        until(advance, lambda: f"stuck at step {steps()}")


def reference(consortium, kind, results):
    missed = [f"--drop={site}@{each['round']}" for each in results["rounds"] for site in each["excluded"]]
    missed = missed if "deadline" in kind else []
    out = consortium.folder / f"embedded {kind} {' '.join(missed)}"[:200].replace("--drop=", "")
    return (out if out.exists() else consortium.embedded(STUDIES[kind], out, *missed)), len(missed)


def run(consortium, seed):
    chance, tally = random.Random(seed), Counter()
    (kind,) = chance.choices(list(STUDIES), [7, 1.5, 1.5])
    study, logged = consortium.propose(STUDIES[kind]), [each.log.stat().st_size for each in consortium]

    def logs():
        return [each.log.read_bytes()[size:].decode() for each, size in zip(consortium, logged, strict=True)]

    cases = [until(partial(each.case, study)) for each in consortium]
    for hospital in consortium:
        hospital.approve(study)
    torment(consortium, cases, chance, tally, logs, EXACT_STEPS if kind == "exact" else AVERAGING_STEPS)

    def is_over():
        for hospital in consortium:
            assert hospital.process.poll() is None, f"the service of {hospital.name} has exited"
        return all(case.is_finished for case in cases)

    until(is_over, lambda: {each.name: each.line(study) for each in consortium})
    folders, heads = zip(*(each.export(study) for each in consortium), strict=True)
    assert len(set(heads)) == 1, "the sites have different heads"
    assert len({(each / "model.safetensors").read_bytes() for each in folders}) == 1, "the models differ"
    results = json.loads((folders[0] / "results.json").read_text())
    folder, missed = reference(consortium, kind, results)
    found, expected = estimates(folders[0]), estimates(folder)
    assert found.keys() == expected.keys()
    for term, value in expected.items():
        # A site that drops out in mid-round changes the next round's fixed-point scale, and so its rounding.
        assert math.isclose(found[term], value, rel_tol=1e-4 if missed else 1e-9), (term, found[term], value)
    until(lambda: all(len(each.case(study).proposal.heads) == len(NAMES) for each in consortium))
    for hospital, folder in zip(consortium, folders, strict=True):
        hospital("study", "purge", study)
        shutil.rmtree(folder)
    said = "".join(logs())
    assert "should not" not in said and "Traceback" not in said, said
    tally.update(
        {kind: 1, "rounds missed by a site": missed, "runs with a failed write": "cannot be used" in said}
    )
    return tally


@contextmanager
def arena(folder):
    with ExitStack() as stack:
        hospitals = [Hospital(folder / name, name, apart=True) for name in NAMES]
        for hospital in hospitals:
            hospital.home.folder.mkdir(parents=True)
            mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", hospital.home.folder]
            if subprocess.run(mount, capture_output=True, check=False).returncode == 0:
                stack.callback(subprocess.run, ["umount", "--lazy", hospital.home.folder], check=True)
            hospital.init()
        consortium = stack.enter_context(founded(folder, hospitals, replicas=3))
        for hospital in hospitals:
            hospital.line_out = line = stack.enter_context(Line(consortium.brokers.brokers))
            stack.callback(line.shutdown)
            with hospital.home.settings_file.open("a") as settings:
                settings.write(f'proxy = "http://127.0.0.1:{line.server_address[1]}"\n')
        yield consortium.start()


def run_batch(seeds):
    """After a failure, its logs are kept and the other seeds get a new consortium."""
    tally, seeds = Counter(), list(seeds)
    while seeds:
        folder, seed = Path(tempfile.mkdtemp(prefix="medquorum-chaos-")), seeds[0]
        try:
            with arena(folder) as consortium:
                for seed in list(seeds):
                    began, counts = time.monotonic(), run(consortium, seed)
                    tally += counts + Counter(passed=1)
                    seeds.remove(seed)
                    print(f"{seed}: {', '.join(+counts)} ({time.monotonic() - began:.0f} s)", flush=True)
            shutil.rmtree(folder)
        except Exception as error:
            print(f"{seed} FAILED: {error!r}. The logs are in {folder}.", flush=True)
            tally["failed"] += 1
            seeds = [each for each in seeds if each != seed]
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for option, default in ("--runs", 100), ("--first", 0), ("--jobs", 2):
        parser.add_argument(option, type=int, default=default)
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.runs)
    with ProcessPoolExecutor(args.jobs) as pool:
        tally = sum(
            pool.map(run_batch, [seeds[at : at + BATCH] for at in range(0, args.runs, BATCH)]), Counter()
        )
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    minutes = (used.ru_utime + used.ru_stime) / 60
    print(f"\n{tally.pop('passed', 0)} of {args.runs} passed, in {minutes:.1f} CPU-minutes")
    for what, count in sorted(tally.items()):
        print(f"{count:5}  {what}")
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main())
