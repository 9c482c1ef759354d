"""Where a study stands at this site, in a line."""

from dataclasses import dataclass

from medquorum.runtime.site.proposals import Case
from medquorum.runtime.site.status import StudyStatus, read_status


@dataclass(frozen=True)
class Standing:
    line: str
    is_over: bool = False
    paused_at: int | None = None


def standing(case: Case) -> Standing:
    proposal, me, service = case.proposal, case.identity.name, read_status(case.home)
    status = (service and service.studies.get(proposal.id)) or StudyStatus()
    problem = (status.problem or "").replace("\n", " ")
    if case.is_finished:
        return Standing("finished", is_over=True)
    if proposal.ended or me in proposal.left:
        reasons = " ".join(case.reasons()).replace("\n", " ") or proposal.ended
        here = f" Here: {problem}" if problem and problem not in str(reasons) else ""
        return Standing(f"ended{'' if proposal.ended else ' for this site'}. {reasons}{here}", is_over=True)
    if proposal.head and case.consent is None:
        return Standing("finished, and this site holds no copy", is_over=True)
    if not proposal.has_begun:
        return Standing(
            f"waiting for approval by {', '.join(s for s in proposal.cards if s not in proposal.approvals)}"
        )
    if case.consent is None:
        return Standing("not running here: approve it again, or wait for the withdrawal to be recorded")
    if service is None:
        return Standing("approved, but this site's service is not running")
    if problem:
        return Standing(f"held up: {problem}", paused_at=status.paused_at)
    return Standing(f"running: {status.line}" + (f"; {status.waiting}" if status.waiting else ""))
