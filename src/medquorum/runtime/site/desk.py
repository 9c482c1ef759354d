"""A command reads the site's copy of the consortium's ledger, and leaves requests for the service."""

import time
from collections.abc import Iterable
from contextlib import closing
from typing import Literal, TypeVar

import msgspec

from medquorum.crypto.keys import Card, Identity
from medquorum.errors import InputError, MedquorumError
from medquorum.ledger.consortium import ConsortiumRules, Founding, Request
from medquorum.ledger.history import History, Rejected
from medquorum.ledger.messages import Entry, canonical
from medquorum.ledger.store import Store
from medquorum.runtime.site.home import Home, read_json, write_whole

T = TypeVar("T")
PATIENCE = 20.0
"""Seconds that a command waits for its request to be final."""


class Invitation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """All that a site needs to find a consortium. It is public."""

    founding: Founding
    brokers: str
    """Where the brokers were when it was written."""
    height: int
    """The ledger's height at that time. From there on, the ledger says where they are."""
    format: Literal[1] = 1


class Desk:
    def __init__(self, home: Home) -> None:
        self.home, self.identities = home, home.identities()
        self.name = self.identities[0].name
        invitation = read_json(home.invitation_file, Invitation)
        if invitation is None:
            raise InputError(
                f"{self.name} is in no consortium.\nRun `medquorum consortium join` with an invitation, "
                "or `medquorum consortium found`."
            )
        self.invitation = invitation
        self.rules = ConsortiumRules(invitation.founding)
        self.history = History(self.rules)
        self._rejections: dict[bytes, str | None] = {}
        self.refresh()

    def refresh(self) -> None:
        with closing(Store(self.home.ledger_file)) as store:
            for final in store.finals(self.history.height):
                for entry, reason in zip(final.block.entries, self.history.extend(final.block), strict=True):
                    if entry.head.author == self.name:
                        self._rejections[canonical(entry.head.body)] = reason

    @property
    def brokers(self) -> str:
        return (
            self.rules.brokers if self.history.height >= self.invitation.height else self.invitation.brokers
        )

    def holder_of(self, card: Card | None) -> Identity | None:
        return next((identity for identity in self.identities if identity.card == card), None)

    @property
    def member(self) -> Identity:
        """This site's key, as the ledger knows it."""
        identity = self.holder_of(self.rules.members.get(self.name))
        if identity is None:
            raise InputError(
                f"{self.name} is not a member of {self.rules.founding.name}, as far as its ledger "
                "goes.\nThe members must vote it in, and `medquorum site run` must be running to learn of it."
            )
        return identity

    def check(self, request: Request) -> None:
        """Refuse at once what the rules would reject."""
        trial = Desk(self.home)
        try:
            trial.rules.apply(Entry.sign(trial.member, self.rules.ledger, 0, request, None))
        except Rejected as rejection:
            raise InputError(f"the consortium's rules refuse this: {rejection}.") from None

    def send(self, request: Request) -> bool:
        """True once it is final. Otherwise it stays queued, and goes out when the service can send it."""
        self.check(request)
        key = canonical(msgspec.to_builtins(request))
        self._rejections.pop(key, None)
        write_whole(self.home.requests / f"{time.time_ns():020}.json", request)
        give_up = time.monotonic() + PATIENCE
        while key not in self._rejections:
            if time.monotonic() > give_up or not self.home.is_serving:
                return False
            time.sleep(0.05)
            self.refresh()
        if reason := self._rejections[key]:
            raise MedquorumError(f"the ledger recorded the request as rejected: {reason}.")
        return True


def one_of(matches: Iterable[T], typed: str, what: str, listing: str) -> T:
    found = list(matches)
    if len(found) != 1:
        fault = f'"{typed}" fits more than one {what}' if found else f'there is no {what} "{typed}"'
        raise InputError(f"{fault}.\nGive its id, as `medquorum {listing}` shows it.")
    return found[0]
