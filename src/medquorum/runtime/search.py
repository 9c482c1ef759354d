"""Lists a run folder's ledger for people. It checks nothing: that is the audit's job."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import msgspec

from medquorum.errors import AuditFailed, InputError
from medquorum.ledger.archive import EntryLine, decode_line
from medquorum.ledger.study import Attest, Back, Body, Deadline, Say
from medquorum.runtime.folder import LEDGER_FILE, open_ledger


class Line(msgspec.Struct, frozen=True):
    height: int
    author: str
    kind: str
    round: int | None
    topic: str | None
    summary: str
    rejected: str | None
    excluded: tuple[str, ...] = ()


def entries(
    folder: str | PathLike[str], *, site: str | None = None, round: int | None = None
) -> Iterator[Line]:
    """With `site`, its own entries and the verdicts that left it out."""
    with open_ledger(Path(folder)) as (charter, lines):
        names = [card.name for card in charter.members]
        if site is not None and site not in names:
            raise InputError(f'{folder} has no site "{site}".\nIts sites are {", ".join(names)}.')
        for number, data in lines:
            try:
                read = decode_line(data)
            except (ValueError, RecursionError):
                raise AuditFailed(f"{LEDGER_FILE}, line {number}: not an entry or a block.") from None
            if isinstance(read, EntryLine):
                line = _describe(read)
                if site in (None, line.author, *line.excluded) and round in (None, line.round):
                    yield line


def _describe(line: EntryLine) -> Line:
    try:
        body: Body = msgspec.convert(line.entry.body, Body)
    except msgspec.ValidationError:
        return Line(line.height, line.entry.author, "malformed", None, None, "", line.rejected)
    topic, excluded = None, ()
    match body:
        case Say(terms=terms):
            kind = terms.phase.split(" ")[0]
            summary = f"sealed, hash {line.entry.attachment[:16]}" if line.entry.attachment else "present"
        case Attest(verdict=verdict):
            kind, topic, excluded = "attest", verdict.topic, verdict.excluded  # type: ignore[assignment]
            summary = f"{verdict.kind} {verdict.outcome}" + (
                f", without {', '.join(excluded)}" * bool(excluded)
            )
        case Deadline(terms=terms):
            kind, summary = "deadline", f"stopped waiting in {terms.phase}"
        case Back():
            kind, summary = "back", "caught up"
    return Line(
        line.height, line.entry.author, kind, body.round or None, topic, summary, line.rejected, excluded
    )
