"""`init` and `check`: what a site does before a study."""

import argparse
import shlex
from pathlib import Path

from medquorum.cli.terminal import Commands, add_command, aligned, counting, listing, say, section
from medquorum.errors import InputError


def register(commands: Commands) -> None:
    init = add_command(commands, "init", _init, "write a commented study file")
    init.add_argument("data", type=Path, nargs="?", metavar="DATA", help="one site's table or images")
    init.add_argument("--label", metavar="COLUMN", help="the outcome's column (default: a guess)")
    init.add_argument(
        "--out",
        type=Path,
        default=Path("study.toml"),
        metavar="FILE",
        help="a new file (default: study.toml)",
    )
    init.add_argument("--recipe", help=argparse.SUPPRESS)

    check = add_command(commands, "check", _check, "a site's dry run: what is wrong, and what would leave")
    check.add_argument("study", type=Path, metavar="STUDY", help="the study file")
    check.add_argument("data", type=Path, metavar="DATA", help="this site's table or images")
    check.add_argument("--sites", type=counting, metavar="N", help="how many sites will take part, if known")


def _init(args: argparse.Namespace) -> None:
    """Write a commented study file, with guesses from DATA if it is given."""
    from medquorum.data.images.listing import read_either
    from medquorum.runtime.new_files import refuse_existing, write_new
    from medquorum.runtime.starter import starter
    from medquorum.runtime.study import read_study

    if args.recipe is not None:
        raise InputError(f'there is no recipe "{args.recipe}": this version has none.\nLeave --recipe out.')
    refuse_existing(args.out)
    table = read_either(args.data) if args.data else None
    write_new(args.out, starter(args.out.stem, table, args.label).encode())
    label = read_study(args.out).data.label
    remark = (
        "" if args.label else " That is a guess." if args.data else " Change it to your outcome's column."
    )
    files = shlex.join([str(args.out), str(args.data or "DATA")])
    say(
        f'Wrote {args.out}, with label = "{label}".{remark}',
        f"Read it through, then run: medquorum check {files}",
    )


def _check(args: argparse.Namespace) -> None:
    """Try a study on one site's table. Nothing is sent or written."""
    from medquorum.data.findings import inspect
    from medquorum.data.images.listing import read_data
    from medquorum.runtime.compatibility import idle_options, usable_study
    from medquorum.runtime.disclosure import what_leaves

    study = usable_study(args.study, args.sites)
    found = inspect(read_data(args.data, study.data), study.data, study.model.outcome)
    if found.problems:
        raise InputError("\n".join(found.problems))
    how = "fitted exactly" if study.exact else "trained by averaging"
    say(
        f"{args.data}: {found.rows:,} rows of {found.patients:,} patients.",
        f'A {study.model.name} model of "{study.data.label}", {how}.',
    )
    section("Columns", aligned(list(found.roles.items())))
    section("Images", found.images)
    section("Levels that this site would name", listing(found.levels))
    for heading, lines in what_leaves(study, args.sites).items():
        section(heading, lines)
    warnings = [*idle_options(study), *found.warnings]
    section("Warnings", (warning.replace("\n", " ") for warning in warnings))
    say("", f"{args.data} can take part. This check sent nothing.")
