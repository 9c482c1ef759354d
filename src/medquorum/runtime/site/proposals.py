"""A proposed study as one site sees it, and what its operator decides about it."""

import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec

from medquorum.collective.record import StudyKeys
from medquorum.collective.roster import Roster
from medquorum.crypto.keys import Identity
from medquorum.crypto.sealing import derive, digest, seal, unseal
from medquorum.data.findings import inspect
from medquorum.errors import InputError
from medquorum.ledger.consortium import Approve, Leave, Proposal, Propose, Words
from medquorum.ledger.store import Store
from medquorum.ledger.study import Charter
from medquorum.models import supplies
from medquorum.runtime import folder
from medquorum.runtime.compatibility import compatible_study, usable_study
from medquorum.runtime.new_files import refuse_content
from medquorum.runtime.participant import BLOBS, STORE, charter_of
from medquorum.runtime.site import datasets
from medquorum.runtime.site.desk import Desk, one_of
from medquorum.runtime.site.home import Home, read_json, write_whole
from medquorum.runtime.site.settings import read_settings
from medquorum.runtime.study import Study, StudySource
from medquorum.transport.blobs import Blobs

MAX_BRIEF = 2**17


class Brief(msgspec.Struct, frozen=True):
    """What a proposal tells its participants, and nobody else."""

    study: bytes
    dataset: Words
    purpose: Words


class Consent(msgspec.Struct, frozen=True):
    """The site's own half of an approval. Without this file, nothing reads its data for the study."""

    dataset: str
    approval: Approve
    format: Literal[1] = 1


class Finished(msgspec.Struct, frozen=True):
    head: str
    files: dict[str, bytes]
    local: list[str]
    format: Literal[1] = 1


def today() -> date:
    return datetime.now(UTC).date()


@dataclass(frozen=True)
class Case:
    """One proposal, opened with this site's key."""

    home: Home
    proposal: Proposal
    identity: Identity
    secret: bytes
    brief: Brief

    @classmethod
    def open(cls, home: Home, identities: Collection[Identity], ledger: str, proposal: Proposal) -> "Case":
        body = proposal.body
        identity = next((each for each in identities if each.card in proposal.cards.values()), None)
        if identity is None:
            raise InputError(
                f"study {proposal.id[:8]} is among other sites or keys, so this one cannot read it."
            )
        key = identity.pair_key(proposal.cards[proposal.proposer], ledger)
        secret = bytes(unseal(key, body.secrets[identity.name], b"study secret") or b"")
        keys = StudyKeys.of(secret)
        try:
            brief = msgspec.msgpack.decode(unseal(keys.channel, body.brief, b"brief") or b"", type=Brief)
        except (ValueError, RecursionError):
            brief = None
        if brief is None or digest(brief.study, keys.salt) != body.study:
            raise InputError(
                f"study {proposal.id[:8]} cannot be read.\nAsk {proposal.proposer} to propose it again."
            )
        return cls(home, proposal, identity, secret, brief)

    @cached_property
    def study(self) -> Study:
        """Checked here as a study file would be, since its proposer is not trusted."""
        try:
            return compatible_study(
                msgspec.json.decode(self.brief.study, type=dict), len(self.proposal.cards)
            )
        except (ValueError, RecursionError) as error:
            raise InputError(f"study {self.short} cannot run on this release: {error}") from None

    @property
    def short(self) -> str:
        return self.proposal.id[:8]

    @property
    def folder(self) -> Path:
        return self.home.study(self.proposal.id)

    @property
    def charter(self) -> Charter:
        return charter_of(self.proposal.cards.values(), self.brief.study, self.secret, self.proposal.id)

    @property
    def consent(self) -> Consent | None:
        return read_json(self.folder / "consent.json", Consent, "Approve the study again")

    @property
    def is_finished(self) -> bool:
        return (self.folder / "finished.json").is_file()

    @property
    def finished(self) -> Finished | None:
        return read_json(self.folder / "finished.json", Finished)

    def finish(self, finished: Finished) -> None:
        write_whole(self.folder / "finished.json", finished)

    @property
    def failure_file(self) -> Path:
        """Why the study failed here. It may quote this site's data."""
        return self.folder / "failure.json"

    def go_ahead(self, step: int) -> Path:
        """The file by which the operator agrees to go on after a pause."""
        return self.folder / f"resume-{step}"

    def objections(self, dataset: str) -> list[str]:
        roster = Roster(tuple(self.proposal.cards), self.study.aggregation.protection == "masked")
        return list(read_settings(self.home).policy.objections(self.study, roster.least, dataset))

    def read_data(self, name: str) -> tuple[datasets.Usable, str]:
        """The rows that the study may use, if the policy lets it, and their salted hash."""
        if objections := self.objections(name):
            raise InputError(
                f"this site's policy refuses study {self.short}: {'; '.join(objections)}.\n"
                f"Decline the study, or change {self.home.settings_file}."
            )
        supplies.look_in(self.home.folder / "models")
        supplies.pinned(self.study.model)  # A missing or changed file is named now, not in mid-study.
        dataset = datasets.find(self.home, name)
        usable = datasets.read(dataset, self.study.data)
        if datasets.miscounts_patients(dataset, usable.table, self.study.data):
            column = dataset.patient or "patient"
            raise InputError(
                f'patients have several rows in "{name}", and study {self.short} would count each row '
                f'towards min_cell.\nDecline it, and ask for a study with patient = "{column}".'
            )
        return usable, digest(usable.table.digest(), derive("data salt", self.identity.secret, self.secret))

    def leaving(self, how: Literal["declined", "withdrew", "stopped", "failed"], reason: str) -> Leave:
        sealed = seal(StudyKeys.of(self.secret).channel, reason[:1500].encode(errors="replace"), b"reason")
        return Leave(self.proposal.id, how, bytes(sealed))

    def reasons(self) -> Iterator[str]:
        for site, leave in self.proposal.left.items():
            reason = unseal(StudyKeys.of(self.secret).channel, leave.reason, b"reason") or b""
            yield f"{site} {leave.how}: {bytes(reason).decode(errors='replace') or 'no reason given'}"


def cases(desk: Desk) -> Iterator[Case]:
    """The studies that this site can read, oldest first."""
    for proposal in desk.rules.proposals.values():
        try:
            case = Case.open(desk.home, desk.identities, desk.rules.ledger, proposal)
        except InputError:
            continue
        yield case


def name_of(case: Case) -> str:
    try:
        return case.study.name
    except InputError:
        return "(cannot run on this release)"


def find(desk: Desk, typed: str, *, exactly: bool = False) -> Case:
    """By the start of its id or by its name. Of several with one name, the unfinished one is meant.

    An approver must name it `exactly`: the study that was read may since have given way to a namesake.
    """
    known = list(cases(desk))
    by_id = [case for case in known if len(typed) >= 4 and case.proposal.id.startswith(typed.lower())]
    named = [case for case in known if name_of(case) == typed]
    unfinished = [case for case in named if not case.proposal.is_over]
    matches = by_id + named if exactly else by_id or unfinished or named
    return one_of({case.proposal.id: case for case in matches}, typed, "study", "study list")


def proposing(desk: Desk, source: StudySource, dataset: str, purpose: str, sites: Collection[str]) -> Propose:
    members, me = desk.rules.members, desk.member
    for site in set(sites) - members.keys():
        raise InputError(f'"{site}" is not a member.\nThe members are {", ".join(members)}.')
    names = {me.name, *(sites or members)}
    study, secret = folder.as_json(usable_study(source, len(names))), secrets.token_bytes(32)
    keys, brief = StudyKeys.of(secret), msgspec.msgpack.encode(Brief(study, dataset, purpose))
    if len(brief) > MAX_BRIEF:
        raise InputError("the study is over 128 kB.\nLeave data.features out, and list data.exclude instead.")
    sealed = {
        site: bytes(seal(me.pair_key(members[site], desk.rules.ledger), secret, b"study secret"))
        for site in names
    }
    return Propose(digest(study, keys.salt), bytes(seal(keys.channel, brief, b"brief")), sealed)


def approve(
    desk: Desk, case: Case, dataset: str, *, approver: str, purpose: str, ethics: str, expires: date
) -> tuple[bool, list[str]]:
    """Whether the approval is final yet, and what a dry run on the data warns of."""
    if expires < today():
        raise InputError(f"an approval that expires on {expires} has expired already.\nGive a later day.")
    if desk.name not in desk.rules.lagging(case.proposal):
        raise InputError(
            f"study {case.short} has ended for this site.\nSee `medquorum study show {case.short}`."
        )
    usable, data = case.read_data(dataset)
    earlier, consent = case.proposal.approvals.get(desk.name), case.consent
    replaces = earlier.data if earlier and earlier.data != data else None
    # A restored site cannot tell how far it had got.
    if replaces and (consent is None or consent.approval.data != replaces or (case.folder / STORE).exists()):
        raise InputError(
            f'study {case.short} began on other data than "{dataset}" holds now, and cannot change to it.\n'
            "Put the earlier file back, or withdraw and propose the study again."
        )
    found = inspect(usable.table, case.study.data, case.study.model.outcome)
    if found.problems:
        raise InputError("\n".join(found.problems))
    study = case.proposal.body.study
    approval = Approve(case.proposal.id, study, data, approver, purpose, ethics, expires, replaces)
    desk.check(approval)
    write_whole(case.folder / "consent.json", Consent(dataset, approval))
    return desk.send(approval), [*usable.warnings, *found.warnings]


def leave(desk: Desk, case: Case, how: Literal["declined", "withdrew", "stopped"], reason: str) -> bool:
    """This site stops at once, whether or not the others can be told."""
    request = case.leaving(how, reason)
    desk.check(request)
    (case.folder / "consent.json").unlink(missing_ok=True)
    return desk.send(request)


def export(case: Case, out: Path) -> None:
    finished = case.finished
    if finished is None:
        raise InputError(
            f"study {case.short} has no finished run here.\nSee `medquorum study show {case.short}`."
        )
    refuse_content(out)
    out.mkdir(parents=True, exist_ok=True)
    try:
        with closing(Store(case.folder / STORE)) as store:
            files = {folder.STUDY_FILE: case.brief.study, **finished.files}
            folder.write(
                out, case.charter, store, Blobs(case.folder / BLOBS), StudyKeys.of(case.secret), files
            )
    except BaseException:
        shutil.rmtree(out)
        raise
    (case.folder / "exported").touch()


def purge(case: Case, *, unexported: bool) -> None:
    """Delete the site's working data. The consortium's ledger keeps the approvals and the head."""
    proposal, name = case.proposal, case.identity.name
    if not (proposal.is_over or name in proposal.left):
        raise InputError(f"study {case.short} has not ended.\nWait for it, or withdraw from it first.")
    if case.is_finished and not unexported and not (case.folder / "exported").exists():
        raise InputError(
            f"study {case.short} was never exported, so its results would be lost here.\n"
            "Run `medquorum study export` first, or add --unexported."
        )
    if case.folder.exists():
        # The service lets go of a study whose folder is gone, and writes nothing under the new name.
        case.folder.rename(case.folder.with_suffix(f".{secrets.token_hex(4)}"))
    for renamed in case.folder.parent.glob(f"{proposal.id}.*"):
        shutil.rmtree(renamed)
