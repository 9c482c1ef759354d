"""Measure NVIDIA FLARE. Modes: fedavg and swarm (simulator, one process a site)."""

import sys

from runner import HERE, Run, arguments


def main():
    parser = arguments(["fedavg", "swarm"])
    parser.add_argument("--defaults", action="store_true", help="leave every polling interval at its default")
    parser.add_argument(
        "--executor", action="store_true", help="train in an Executor class, not a Client API script"
    )
    run = Run("nvflare", parser.parse_args())
    with run:
        run.start("job", sys.executable, HERE / "flare_app" / "job.py")
        run.watch()


if __name__ == "__main__":
    main()
