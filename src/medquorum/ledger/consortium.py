"""The rules of a consortium's ledger: its members and brokers, and each study from proposal to end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Literal

import msgspec

from medquorum.crypto.keys import Card, Hex32, Signature, SiteName
from medquorum.crypto.sealing import digest
from medquorum.ledger.history import Rejected
from medquorum.ledger.messages import Entry, canonical
from medquorum.ledger.quorum import quorum

MAX_MEMBERS = 256
MAX_OPEN = 64
"""Motions, and likewise unfinished studies, that one member may have started."""

Words = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
Settings = Annotated[str, msgspec.Meta(max_length=2**17)]
"""Where the brokers are. The rules do not read it."""


class Founding(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a consortium's ledger starts from. Its hash is the ledger's id."""

    name: Words
    members: Annotated[tuple[Card, ...], msgspec.Meta(min_length=1, max_length=MAX_MEMBERS)]
    brokers: Settings
    nonce: Hex32
    format: Literal[1] = 1


class _Tagged(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind", tag=str.lower):
    @property
    def id(self) -> str:
        return digest(canonical(self))


class Admit(_Tagged, frozen=True):
    """A card with a member's name replaces that member's, as when its key is lost."""

    card: Card


class Remove(_Tagged, frozen=True):
    site: SiteName


class Move(_Tagged, frozen=True):
    brokers: Settings


Change = Admit | Remove | Move


class Ballot(_Tagged, frozen=True):
    """The first ballot for a change makes it a motion. It passes with a quorum in favour."""

    change: Change
    in_favour: bool


class Rotate(_Tagged, frozen=True):
    card: Card
    proof: Signature
    """By the new key, over the ledger's id."""


class Propose(_Tagged, frozen=True):
    study: Hex32
    """Its salted hash."""
    brief: bytes
    """The study, sealed under its secret."""
    secrets: dict[SiteName, bytes]
    """That secret, sealed to each participant."""


class Approve(_Tagged, frozen=True):
    proposal: Hex32
    study: Hex32
    data: Hex32
    """The hash of the site's data, with a salt that only it holds."""
    approver: Words
    purpose: Words
    ethics: Words
    expires: date
    """The last day, in UTC, on which the study may run. Sites enforce it, since the rules read no clock."""
    replaces: Hex32 | None = None
    """The data's hash in the approval before, if it differs. A restored site may not know of one."""


class Leave(_Tagged, frozen=True):
    proposal: Hex32
    how: Literal["declined", "withdrew", "stopped", "failed"]
    reason: Annotated[bytes, msgspec.Meta(max_length=2**13)]
    """Sealed under the study's secret."""


class Finish(_Tagged, frozen=True):
    proposal: Hex32
    head: Hex32


Request = Ballot | Rotate | Propose | Approve | Leave | Finish


@dataclass
class Motion:
    change: Change
    mover: str
    ballots: dict[str, bool] = field(default_factory=dict)


@dataclass
class Proposal:
    id: str
    proposer: str
    body: Propose
    cards: dict[str, Card]
    """The participants, with the keys that they had at the time."""
    approvals: dict[str, Approve] = field(default_factory=dict)
    """Each site's latest."""
    signed: dict[str, Entry] = field(default_factory=dict)
    """The approvals on which the study began."""
    renewed: dict[str, Entry] = field(default_factory=dict)
    """Each site's latest since then."""
    left: dict[str, Leave] = field(default_factory=dict)
    heads: dict[str, str] = field(default_factory=dict)
    ended: str | None = None
    """Why it ended early."""

    @property
    def has_begun(self) -> bool:
        return len(self.approvals) == len(self.cards)

    @property
    def head(self) -> str | None:
        """The last block of its own ledger, once a quorum of its sites has reported the same."""
        heads = list(self.heads.values())
        return next((head for head in heads if heads.count(head) >= quorum(len(self.cards))), None)

    @property
    def is_over(self) -> bool:
        return bool(self.ended or self.head)


class ConsortiumRules:
    def __init__(self, founding: Founding) -> None:
        self.founding, self.ledger = founding, digest(canonical(founding))
        self.members = {card.name: card for card in founding.members}
        self.brokers, self.moves = founding.brokers, 0
        self.motions: dict[str, Motion] = {}
        self.proposals: dict[str, Proposal] = {}

    def seated(self, proposal: Proposal) -> set[str]:
        """The sites that are still in a study, under the keys that it was proposed to."""
        members = {site for site, card in proposal.cards.items() if self.members.get(site) == card}
        return set() if proposal.ended else members - proposal.left.keys()

    def lagging(self, proposal: Proposal) -> set[str]:
        """Those of them that do not have its result yet."""
        return self.seated(proposal) - proposal.heads.keys()

    def is_ripe(self, pending: Sequence[Entry]) -> bool:
        return True

    def apply(self, entry: Entry) -> None:
        author = entry.head.author
        try:
            request: Request = msgspec.convert(entry.head.body, Request)
        except msgspec.ValidationError:
            raise Rejected("malformed") from None
        if author not in self.members or not self.members[author].signed(
            "entry", entry.text, entry.signature
        ):
            raise Rejected("its author is not a member")  # Removed, or given a new key, within this block.
        match request:
            case Ballot():
                self._count(author, request)
            case Rotate(card, proof):
                if card.name != author or not card.signed("rotation", self.ledger.encode(), proof):
                    raise Rejected("the new key is not its author's")
                if objection := self._objection(Admit(card)):
                    raise Rejected(objection)
                self._enact(Admit(card))
            case Propose():
                self._propose(author, request)
            case Approve():
                self._approve(self._proposal(author, request.proposal), entry, request)
            case Leave():
                self._leave(self._proposal(author, request.proposal), author, request)
            case Finish(_, head):
                proposal = self._proposal(author, request.proposal)
                if not proposal.has_begun or author not in self.lagging(proposal):
                    raise Rejected("the study is not running at this site")
                proposal.heads[author] = head

    def _count(self, author: str, ballot: Ballot) -> None:
        change = ballot.change
        if objection := self._objection(change):
            raise Rejected(objection)
        if change.id not in self.motions:
            if not ballot.in_favour:
                raise Rejected("there is no such motion")
            if sum(motion.mover == author for motion in self.motions.values()) >= MAX_OPEN:
                raise Rejected("too many open motions")
        motion = self.motions.setdefault(change.id, Motion(change, author))
        motion.ballots[author] = ballot.in_favour
        needed, ballots = quorum(len(self.members)), list(motion.ballots.values())
        if ballots.count(True) >= needed:
            del self.motions[change.id]
            self._enact(change)
        elif len(self.members) - ballots.count(False) < needed or not any(ballots):
            del self.motions[change.id]

    def _objection(self, change: Change) -> str | None:
        match change:
            case Admit(card):
                others = [each for each in self.members.values() if each.name != card.name]
                if card == self.members.get(card.name):
                    return "it is a member already"
                if any(clash(card, other) for other in others):
                    return "another member has that name or key"
                if len(others) >= MAX_MEMBERS:
                    return "the consortium is full"
            case Remove(site) if site not in self.members or len(self.members) == 1:
                return "that site is not a member, or is the last one"
            case Move(brokers) if brokers == self.brokers:
                return "those are the present brokers"
        return None

    def _enact(self, change: Change) -> None:
        match change:
            case Move(brokers):
                self.brokers, self.moves = brokers, self.moves + 1
            case Admit(card):
                self._retire(card.name, "has a new key")
                self.members[card.name] = card
            case Remove(site):
                self._retire(site, "is no longer a member")
                del self.members[site]
        self.motions = {
            key: motion
            for key, motion in self.motions.items()
            if any(motion.ballots.values()) and not self._objection(motion.change)
        }

    def _retire(self, site: str, why: str) -> None:
        """A key that may be in the wrong hands keeps no vote, and no seat in a study."""
        for motion in self.motions.values():
            motion.ballots.pop(site, None)
        for proposal in self.proposals.values():
            if site in self.lagging(proposal) and not proposal.is_over:
                proposal.ended = f"{site} {why}"

    def _propose(self, author: str, body: Propose) -> None:
        if body.id in self.proposals:
            raise Rejected("it is proposed already")
        if author not in body.secrets or not body.secrets.keys() <= self.members.keys():
            raise Rejected("its sites must be members, and include its author")
        if sum(each.proposer == author and not each.is_over for each in self.proposals.values()) >= MAX_OPEN:
            raise Rejected("too many unfinished studies")
        cards = {site: self.members[site] for site in sorted(body.secrets)}
        self.proposals[body.id] = Proposal(body.id, author, body, cards)

    def _proposal(self, author: str, key: str) -> Proposal:
        proposal = self.proposals.get(key)
        if proposal is None or proposal.cards.get(author) != self.members[author]:
            raise Rejected("its author is in no such study")
        return proposal

    def _approve(self, proposal: Proposal, entry: Entry, approval: Approve) -> None:
        author = entry.head.author
        if author not in self.lagging(proposal):
            raise Rejected("the study has ended for this site")
        if approval.study != proposal.body.study:
            raise Rejected("it approves another study")
        earlier = proposal.approvals.get(author, approval)
        if earlier.data not in (approval.data, approval.replaces):
            raise Rejected("this site has approved the study on other data")
        (proposal.renewed if proposal.has_begun else proposal.signed)[author] = entry
        proposal.approvals[author] = approval

    def _leave(self, proposal: Proposal, author: str, leave: Leave) -> None:
        if proposal.is_over or (author in proposal.left and leave.how != "stopped"):
            raise Rejected("the study has ended for this site")
        if leave.how == "stopped" and author != proposal.proposer:
            raise Rejected("only the site that proposed a study can stop it for all")
        proposal.left[author] = leave
        remaining = len(proposal.cards) - len(proposal.left)
        if leave.how != "withdrew" or not proposal.has_begun or remaining < quorum(len(proposal.cards)):
            proposal.ended = f"{author} {leave.how}"


def clash(card: Card, other: Card) -> bool:
    """Whether two cards could be taken for one another."""
    keys = {card.signing, card.sealing, card.login} & {other.signing, other.sealing, other.login}
    return bool(keys) or card.name.casefold() == other.name.casefold()
