"""A ledger as a text file: the charter, then each block's entries followed by its votes, a JSON line each."""

from collections.abc import Iterable, Iterator
from typing import NoReturn

import msgspec

from medquorum.crypto.keys import Hex32, Signature, SiteName
from medquorum.errors import AuditFailed
from medquorum.ledger.history import History
from medquorum.ledger.messages import Block, Certified, Count, Entry, Text, Vote, canonical


class _Line(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="line"):
    height: Count


class EntryLine(_Line, frozen=True, tag="entry"):
    entry: Text
    signature: Signature
    rejected: str | None


class BlockLine(_Line, frozen=True, tag="block"):
    hash: Hex32
    epoch: Count
    commits: dict[SiteName, Signature]


decode_line = msgspec.json.Decoder(EntryLine | BlockLine).decode


def lines(history: History, final: Certified) -> Iterator[bytes]:
    """Extend the history by one block, and give that block's lines."""
    block = final.block
    for entry, rejected in zip(block.entries, history.extend(block), strict=True):
        yield canonical(EntryLine(block.height, entry.head, entry.signature, rejected)) + b"\n"
    commits = {vote.author: vote.signature for vote in final.votes}
    yield canonical(BlockLine(block.height, block.hash, final.epoch, commits)) + b"\n"


def follow(history: History, name: str, numbered: Iterable[tuple[int, bytes]]) -> Iterator[Block]:
    """Check every line after the charter, and yield each block once the history has taken it in."""
    entries: list[Entry] = []
    raw: list[tuple[int, bytes]] = []

    def fail(number: int, cause: str) -> NoReturn:
        raise AuditFailed(f"{name}, line {number} (block {history.height + 1}): {cause}.")

    for number, data in numbered:
        raw.append((number, data))
        try:
            line = decode_line(data)
            if isinstance(line, EntryLine):
                entries.append(Entry(canonical(line.entry), line.signature))
        except (ValueError, RecursionError) as error:
            fail(number, f"not an entry or a block ({error})")
        if line.height != history.height + 1:
            fail(number, f"it belongs to block {line.height}, so lines were removed or reordered")
        if isinstance(line, EntryLine):
            if not history.is_authentic(entries[-1]):
                fail(number, f"the entry is not what {line.entry.author!r} signed")
            continue
        block = Block(line.height, history.head, tuple(entries))
        if not entries or block.hash != line.hash:
            fail(number, "the block's hash is not that of its entries, so some were removed or reordered")
        if history.fresh(entries) != block.entries:
            fail(number, "the block repeats an entry")
        votes = [
            Vote(*commit, "commit", line.epoch, line.height, line.hash) for commit in line.commits.items()
        ]
        final = Certified(block, tuple(votes))
        if not votes or not history.is_next(final, "commit"):
            fail(number, f"the block does not carry the signatures of {history.quorum} members")
        # Comparing bytes leaves nothing in the file unchecked, such as a rejection's reason.
        for (at, found), expected in zip(raw, list(lines(history, final)), strict=True):
            if found != expected:
                raise AuditFailed(f"{name}, line {at} (block {block.height}): the line was changed.")
        entries, raw = [], []
        yield block
    if raw:
        fail(raw[-1][0], "the block's votes are missing")
