"""One site following one ledger: it turns messages and ticks into votes, final blocks and epochs.

It has no clock and never waits, so any schedule of events can be replayed. After an exception, such as a
full disk, it must be built again from its store.
"""

from medquorum.crypto.keys import Identity
from medquorum.ledger.finality import Voter
from medquorum.ledger.history import History, Rules
from medquorum.ledger.messages import (
    MAX_BLOCK,
    Block,
    Certified,
    Cut,
    Entry,
    Finals,
    Message,
    Status,
    Vote,
    decode,
    encode,
)
from medquorum.ledger.outbox import Outbox
from medquorum.ledger.pending import Pending
from medquorum.ledger.quorum import faults
from medquorum.ledger.store import Store
from medquorum.transport.link import Link

# In ticks.
RESEND = 2
HEARTBEAT = 8
STALL = 24
"""Before a site asks for a new epoch. It doubles, up to three times, while new epochs bring no block."""

_BATCH = 64


class Follower:
    def __init__(self, identity: Identity, rules: Rules, store: Store, link: Link) -> None:
        self._identity, self._store, self._link = identity, store, link
        self.history = History(rules)
        for final in store.finals():
            self.history.extend(final.block)
        self.voter = Voter(identity, self.history, store)
        self.outbox = Outbox(identity, self.history, store)
        self.pending = Pending(self.history, store.recall("cursor", int) or 0)
        self.heard: dict[str, int] = {}
        """The tick at which each member was last heard from."""
        self.ticks = 0
        self._logged: Block | None = None
        self._heights: dict[str, int] = {}
        self._wishes: dict[str, int] = {}
        self._stuck = self._unheeded = self._urged = self._fruitless = 0

    @property
    def epoch(self) -> int:
        return self.voter.promises.epoch

    def start(self) -> None:
        self._resend()
        self._send(self._status(asking=True))
        self._advance()

    def submit(self, key: str, body: object, attachment: bytes | None = None) -> None:
        """Sign an entry and see it onto the ledger. While it waits, another with its key is ignored."""
        if key not in self.outbox.entries:
            with self._store.transaction:
                entry = self.outbox.add(key, body, attachment)
            self._append(entry)

    def read(self, position: int, data: bytes) -> None:
        """Take the next message of this epoch's log."""
        message = decode(data)
        if isinstance(message, Entry) and message.is_whole and self.history.is_authentic(message):
            self.pending.add(position, message)
            # Only the author of a phase's last entry cuts, so that a phase takes one block.
            if message.head.author == self._identity.name and self.pending.needs_cut:
                self._cut(only_if_ripe=True)
        elif isinstance(message, Cut) and message.epoch == self.epoch and self.history.is_authentic(message):
            self.pending.cut(position)
        if self._logged is None and self.pending.backlog:
            self._advance()

    def hear(self, data: bytes) -> None:
        """Take a message from beside the log."""
        match decode(data):
            case Vote() as vote:
                if self.voter.hear(vote):
                    self._advance()
            case Status() as status if self.history.is_authentic(status):
                self._hear_status(status)
            case Certified() as prepared:
                self.voter.hear_prepared(prepared)
                self._advance()
            case Finals(sender, blocks):
                before = self.history.height
                for final in blocks:
                    if self.history.is_next(final, "commit"):
                        self._finalise(final)
                if self.history.height > before:
                    self._send(self._status(asking=True), sender)
                    self._advance()

    def tick(self) -> None:
        self.ticks += 1
        busy = self.outbox.entries or self.voter.promises.lock or self.pending.entries()
        self._stuck = self._stuck + 1 if busy else 0
        self._unheeded = self._unheeded + 1 if self.outbox.entries else 0
        self._urged = self._urged + 1 if max(self._wishes.values(), default=0) > self.epoch else 0
        waited = max(self._stuck, self._unheeded)
        if waited >= RESEND:
            self._resend()
        if max(waited, self._urged) >= STALL << min(self._fruitless, 3):
            self.move()
        if self.ticks % HEARTBEAT == 0:
            self._announce()
        ahead = [site for site, height in self._heights.items() if height > self.history.height]
        if not self.voter.is_member and self.ticks % HEARTBEAT == 0:
            self._send(self._status(asking=True))  # A newcomer may not know today's members yet.
        elif ahead or waited >= RESEND:
            others = ahead or [site for site in self.history.members if site != self._identity.name]
            if others:
                self._send(self._status(asking=True), others[self.ticks % len(others)])

    def move(self, epoch: int | None = None) -> None:
        """Ask for a new epoch, with a new log. It begins when a quorum asks."""
        promises = self.voter.promises
        wish = epoch or self.epoch + 1
        if wish > promises.wish:
            promises.wish = wish
            self.voter.keep()
            self._announce()
        self._wishes[self._identity.name] = promises.wish
        agreed = self._wish_of(self.history.quorum)
        if agreed > self.epoch:
            with self._store.transaction:
                self.voter.enter(agreed)
                self._store.note("cursor", 0)
            self.pending, self._logged = Pending(self.history, 0), None
            self._stuck = self._unheeded = self._urged = 0
            self._fruitless += 1
            self._resend()
            self._advance()

    def _wish_of(self, count: int) -> int:
        """The highest epoch that so many members have asked for."""
        return sorted((self._wishes.get(site, 0) for site in self.history.members), reverse=True)[count - 1]

    def _hear_status(self, status: Status) -> None:
        site = status.author
        self.heard[site] = self.ticks
        self._heights[site] = max(status.height, self._heights.get(site, 0))
        self._wishes[site] = max(status.wish, self._wishes.get(site, 0))
        if status.asking and status.height < self.history.height:
            self._send(Finals(self._identity.name, self._batch(status.height)), site)
        if status.asking and status.wish < self.epoch:
            self._send(self._status(asking=False), site)
        if status.wish > self.epoch:
            # f + 1 sites include an honest one, so their wish is worth joining.
            joined = max(self._wish_of(faults(len(self.history.members)) + 1), self.voter.promises.wish)
            if joined > self.epoch:
                self.move(joined)

    def _batch(self, after: int) -> tuple[Certified, ...]:
        batch: list[Certified] = []
        size = 0
        for final in self._store.finals(after):
            size += len(encode(final))
            if batch and (size > MAX_BLOCK or len(batch) == _BATCH):
                break
            batch.append(final)
        return tuple(batch)

    def _advance(self) -> None:
        while True:
            self._logged = self._logged or self.pending.next_block()
            match self.voter.step(self._logged):
                case Vote() as vote:
                    self._send(vote)
                case Certified() as final:
                    self._finalise(final)
                case None:
                    return

    def _finalise(self, final: Certified) -> None:
        members, waiting = self.history.members, len(self.outbox.entries)
        self.history.extend(final.block)
        if self.history.members != members:
            self.pending.drop_strangers()
        self._logged = self.pending.next_block()
        with self._store.transaction:
            self._store.add(final)
            self._store.note("cursor", self.pending.cursor)
            self.voter.rise(same_members=self.history.members == members)
            again = self.outbox.settle(final.block)
        for entry in again:
            self._append(entry)
        self._stuck = self._fruitless = 0
        if len(self.outbox.entries) < waiting:
            self._unheeded = 0

    def _resend(self) -> None:
        logged = {entry.text for entry in self.pending.entries()}
        for entry in self.outbox.entries.values():
            # Once in the log, an entry is sent again only now and then, in case others see another log.
            if entry.text not in logged or self.ticks % HEARTBEAT == 0:
                self._append(entry)
        if self.pending.needs_cut:
            self._cut(only_if_ripe=False)
        for vote in self.voter.promises.cast.values():
            self._send(vote)

    def _announce(self) -> None:
        """The prepared block goes first, so that a new epoch begins with it."""
        if self.voter.promises.lock and (self._stuck or self.voter.promises.wish > self.epoch):
            self._send(self.voter.promises.lock)
        self._send(self._status(asking=False))

    def _cut(self, *, only_if_ripe: bool) -> None:
        if not only_if_ripe or self.history.rules.is_ripe(self.pending.entries()):
            self._append(Cut.sign(self._identity, self.history.ledger, self.epoch))

    def _status(self, *, asking: bool) -> Status:
        wish = self.voter.promises.wish
        return Status.sign(self._identity, self.history.ledger, self.history.height, wish, asking)

    def _append(self, message: Entry | Cut) -> None:
        self._link.append(self.epoch, encode(message))

    def _send(self, message: Message, to: str | None = None) -> None:
        self._link.send(encode(message), to)
