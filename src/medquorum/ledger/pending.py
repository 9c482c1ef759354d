"""The part of an epoch's log that is not final yet, cut into would-be blocks."""

from collections import deque

from medquorum.ledger.history import History
from medquorum.ledger.messages import MAX_BLOCK, Block, Entry


class Pending:
    """The next block depends on the log and the history alone, not on where or when a site began to read."""

    def __init__(self, history: History, cursor: int) -> None:
        self._history = history
        self.cursor = cursor
        """The position up to which the log holds nothing new."""
        self._cut: deque[tuple[int, list[Entry]]] = deque()
        self._open: list[Entry] = []
        self._size = 0

    def add(self, position: int, entry: Entry) -> None:
        self._open.append(entry)
        self._size += entry.size
        if self._size > MAX_BLOCK:
            self.cut(position)

    def cut(self, position: int) -> None:
        if self._open:
            self._cut.append((position, self._open))
            self._open, self._size = [], 0

    def drop_strangers(self) -> None:
        """After a change of members or keys."""
        for entries in (self._open, *(entries for _, entries in self._cut)):
            entries[:] = filter(self._history.is_authentic, entries)

    @property
    def backlog(self) -> int:
        return len(self._cut)

    @property
    def needs_cut(self) -> bool:
        return bool(self._history.fresh(self._open))

    def entries(self) -> tuple[Entry, ...]:
        return self._history.fresh([*(entry for _, entries in self._cut for entry in entries), *self._open])

    def next_block(self) -> Block | None:
        while self._cut:
            if entries := self._history.fresh(self._cut[0][1]):
                return Block(self._history.height + 1, self._history.head, entries)
            self.cursor, _ = self._cut.popleft()
        return None
