"""The part of an epoch's log that is not final yet, cut into would-be blocks."""

from collections import deque
from operator import itemgetter

from medquorum.ledger.history import History
from medquorum.ledger.messages import MAX_BLOCK, Block, Cut, Entry

_STRANGERS = 32


class Pending:
    """The next block depends on the log and the history alone, not on where or when a site began to read."""

    def __init__(self, history: History, cursor: int) -> None:
        self._history = history
        self.cursor = cursor
        """The position up to which the log holds nothing new."""
        self._cut: deque[list[tuple[int, Entry | Cut]]] = deque()
        self._open: list[tuple[int, Entry | Cut]] = []
        self._size = 0
        self._strangers: deque[tuple[int, Entry | Cut]] = deque(maxlen=_STRANGERS)
        """A newcomer may write before this site has finalised the block that admits it."""

    def add(self, position: int, message: Entry | Cut) -> None:
        if not self._history.is_authentic(message):
            self._strangers.append((position, message))
        elif isinstance(message, Entry) or self._open:
            self._open.append((position, message))
            self._size += message.size if isinstance(message, Entry) else 0
            if isinstance(message, Cut) or self._size > MAX_BLOCK:
                self._cut.append(self._open)
                self._open, self._size = [], 0

    def read_again(self) -> None:
        """After a change of members or keys."""
        held = sorted([*self._held(), *self._strangers], key=itemgetter(0))
        self._cut, self._open, self._size = deque(), [], 0
        self._strangers.clear()
        for position, message in held:
            if position > self.cursor:
                self.add(position, message)

    @property
    def backlog(self) -> int:
        return len(self._cut)

    @property
    def needs_cut(self) -> bool:
        return bool(self._fresh(self._open))

    def entries(self) -> tuple[Entry, ...]:
        return self._fresh(self._held())

    def next_block(self) -> Block | None:
        while self._cut:
            if entries := self._fresh(self._cut[0]):
                return Block(self._history.height + 1, self._history.head, entries)
            self.cursor, _ = self._cut.popleft()[-1]
        return None

    def _held(self) -> list[tuple[int, Entry | Cut]]:
        return [each for part in (*self._cut, self._open) for each in part]

    def _fresh(self, part: list[tuple[int, Entry | Cut]]) -> tuple[Entry, ...]:
        return self._history.fresh([message for _, message in part if isinstance(message, Entry)])
