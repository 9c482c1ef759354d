"""Plays seeded schedules of faults against the ledger and the private sum.

    python -m benchmarks.schedules [COUNT] [FIRST SEED]

tests/schedules/ holds the simulator, and says what it checks and what stands in for speed.
"""

import sys
import time
from collections import Counter

from tests.schedules.simulator import play


def main(count=10_000, first=0):
    totals, failed, began = Counter(), 0, time.process_time()
    for done, seed in enumerate(range(first, first + count), 1):
        try:
            totals += play(seed)[0]
        except Exception as error:
            failed += 1
            print(f"seed {seed} failed: {error!r}", flush=True)
        if done % 500 == 0:
            print(f"{done:,} played, {failed} failed", file=sys.stderr)
    print(f"{count:,} schedules, {failed} failed, {(time.process_time() - began) / count:.3f} CPU-s each")
    for what, times in sorted(totals.items()):
        print(f"{times:>10,}  {what}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
