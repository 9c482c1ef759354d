"""What reaches the terminal. Names come from files and from other sites, so all of it is escaped here."""

import argparse
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias

from medquorum.errors import InputError

Commands: TypeAlias = "argparse._SubParsersAction[Any]"


def printable(text: str) -> str:
    """One line in which control characters, line breaks and direction marks are spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(*lines: str) -> None:
    """Results, on standard output."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines or ("",):
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def progress(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


@contextmanager
def ticker() -> Iterator[Callable[[str], None]]:
    """Progress of long work: one line that rewrites itself on a terminal, and a line a step in a log."""
    if not sys.stderr.isatty():
        yield progress
        return

    def rewrite(line: str) -> None:
        width = shutil.get_terminal_size().columns - 1
        print(f"\r{printable(line):{width}.{width}}\r", end="", file=sys.stderr, flush=True)

    def show(line: str) -> None:
        if line.startswith("warning: "):
            rewrite("")
            progress(line)
        else:
            rewrite(line)

    try:
        yield show
    finally:
        rewrite("")


def complain(message: str) -> None:
    first, *rest = message.split("\n")
    progress(f"error: {first}")
    for line in rest:
        progress(f"       {line.strip()}")


def section(title: str, lines: Iterable[str]) -> None:
    """A heading and its indented lines, or nothing if there are none."""
    indented = [f"  {printable(line)}" for line in lines]
    if sys.stdout.isatty():
        width = max(40, shutil.get_terminal_size().columns - 1)
        indented = [
            part for line in indented for part in textwrap.wrap(line, width, subsequent_indent="    ")
        ]
    if indented:
        say("", title, *indented)


def listing(lists: Mapping[str, Sequence[str]]) -> list[str]:
    """Each name beside all of its items, which may run over several lines."""
    rows = []
    for name, items in lists.items():
        lines = textwrap.wrap(printable(", ".join(items)) or "(none)", 76, break_on_hyphens=False)
        rows += [("" if number else name, line) for number, line in enumerate(lines)]
    return aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


class Parser(argparse.ArgumentParser):
    """Reports bad usage as every other error is reported: in a line or two."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation in a script would change its meaning when an option is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        complain(f"{message}\nSee `{self.prog} --help`.")
        self.exit(InputError.exit_status)


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], None], summary: str
) -> argparse.ArgumentParser:
    """`summary` is its line in the list of commands, and the docstring of `run` heads its own help."""
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def counting(text: str) -> int:
    """The type of an argument that counts from 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number of at least 1')
    return int(text)
