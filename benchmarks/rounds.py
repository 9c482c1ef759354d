"""A round of medquorum beside one of Flower and of NVIDIA FLARE, in one run on this machine. Linux only.

    python benchmarks/rounds.py [--peers DIR]

Each peer is installed once, at pinned versions, in an environment of its own under DIR. The table is logistic
regression on the Wisconsin breast cancer data. The large model is 11.2 million values with no training, so it
times the framework alone. A time is the median of the rounds after the first.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent / "peers"
CASES = {
    "medquorum: masks, screen, ledger": ("ours", []),
    "medquorum with no screen": ("ours", ["--screen", "none"]),
    "medquorum, 50 ms on each link": ("ours", ["--delay", "50"]),
    "FLARE FedAvg, no protection": ("flare", ["--mode", "fedavg"]),
    "FLARE swarm, no protection": ("flare", ["--mode", "swarm"]),
    "Flower SecAgg+": ("flower", ["--mode", "secagg", "--rounds", "3"]),
}


def python_of(script, peers):
    if script == "ours":
        return sys.executable
    if not (peers / script / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", peers / script], check=True)
        wanted = SCRIPTS / f"requirements-{script}.txt"
        subprocess.run([peers / script / "bin/pip", "install", "-q", "-r", wanted], check=True)
        (peers / script / "installed").touch()
    return peers / script / "bin/python"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", type=Path, default=Path(".venv/peers"), metavar="DIR")
    peers = parser.parse_args().peers.absolute()
    for workload, title in ("w1", "Table"), ("w2", "11.2 million parameters"):
        print(f"\n| {title} | Round, s | Times ours | Processor s | Largest process, MiB | Error |")
        print("|---|---|---|---|---|---|")
        ours = None
        for name, (script, options) in CASES.items():
            if workload == "w2" and "--delay" in options:
                continue
            command = [python_of(script, peers), SCRIPTS / f"{script}.py", "--workload", workload, *options]
            run = json.loads(
                subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
            )
            ours = ours or run
            ratio, error = run["round_s"] / ours["round_s"], run["error_one_round"]
            figures = run["round_s"], f"{ratio:.2f}", run["round_cpu_s"], run["peak_rss_mib"], f"{error:.0e}"
            print("|", " | ".join(map(str, (name, *figures))), "|", flush=True)
    print(
        f"\nA site sent at most {ours['models_sent']} model sizes a round, and got {ours['models_received']}."
    )


if __name__ == "__main__":
    main()
