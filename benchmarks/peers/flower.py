"""Measure Flower. Modes: plain and secagg (SuperLink and SuperNodes)."""

import shutil

from runner import HERE, Run, arguments, free_ports

PROJECT = """[project]
name = "bench"
version = "1.0.0"
description = "Benchmark app"
dependencies = []

[tool.flwr.app]
publisher = "bench"

[tool.flwr.app.components]
serverapp = "{mode}:server"
clientapp = "{mode}:client"
"""


def main():
    args = arguments(["plain", "secagg"]).parse_args()
    run = Run("flwr", args)
    port, *site_ports = free_ports(args.sites + 1)
    address = f"127.0.0.1:{port}"
    run.env.update(
        FLWR_TELEMETRY_ENABLED="0",
        FLWR_DISABLE_UPDATE_CHECK="1",
        FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
        FLWR_SUPEREXEC_TASK_POLL_INTERVAL="0.1",
        FLWR_HOME=str(run.dir / "home"),
    )
    app = run.dir / "app"
    app.mkdir()
    shutil.copy(HERE / "flower_app" / f"{args.mode}.py", app)
    (app / "pyproject.toml").write_text(PROJECT.format(mode=args.mode))
    (run.dir / "home").mkdir()
    (run.dir / "home" / "config.toml").write_text(
        f'[superlink]\ndefault = "bench"\n\n[superlink.bench]\naddress = "{address}"\ninsecure = true\n'
    )
    with run:
        run.start(
            "link",
            "flower-superlink",
            "--insecure",
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--disable-runtime-dependency-installation",
        )
        run.await_port(port)
        for i, site_port in enumerate(site_ports):
            run.start(
                f"site{i}",
                "flower-supernode",
                "--insecure",
                "--superlink",
                address,
                "--host",
                "127.0.0.1",
                "--port",
                site_port,
                "--max-retries",
                10,
                "--node-config",
                f"index={i}",
                FLWR_HOME=str(run.dir / f"home{i}"),
            )
        run.start("run", "flwr", "run", app, "bench", *(["--stream"] if args.keep else []))
        run.watch()


if __name__ == "__main__":
    main()
