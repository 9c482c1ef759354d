"""A site's own entries, from the moment they are signed until they are final."""

from collections.abc import Sequence

from medquorum.crypto.keys import Identity
from medquorum.ledger.history import History
from medquorum.ledger.messages import Entry
from medquorum.ledger.store import Store


class Outbox:
    def __init__(self, identity: Identity, history: History, store: Store) -> None:
        self._identity, self._history, self._store = identity, history, store
        self.entries = store.recall("outbox", dict[str, Entry]) or {}
        """By the key under which each was submitted, in order of their numbers."""

    def add(self, key: str, body: object, attachment: bytes | None) -> Entry:
        """Call it inside a transaction, and send the entry only after that has ended."""
        last = self._history.seqs.get(self._identity.name, 0)
        seq = max([last, *(entry.head.seq for entry in self.entries.values())]) + 1
        self.entries[key] = Entry.sign(self._identity, self._history.ledger, seq, body, attachment)
        self._store.note("outbox", self.entries)
        return self.entries[key]

    def settle(self, final: Sequence[Entry]) -> list[Entry]:
        """Drop what is final. An entry that can no longer become so is signed again, and returned.

        That is one that a later entry overtook, or whose key has given way to this site's present one.
        """
        if not self.entries:
            return []
        texts = {entry.text for entry in final}
        waiting = {key: entry for key, entry in self.entries.items() if entry.text not in texts}
        self.entries = {key: entry for key, entry in waiting.items() if self._may_follow(entry)}
        self._store.note("outbox", self.entries)
        overtaken = {key: entry for key, entry in waiting.items() if key not in self.entries}
        return [self.add(key, entry.head.body, entry.attachment) for key, entry in overtaken.items()]

    def _may_follow(self, entry: Entry) -> bool:
        history, me = self._history, self._identity
        retired = history.members.get(me.name) == me.card and not history.is_authentic(entry)
        return entry.head.seq > history.seqs.get(me.name, 0) and not retired
