"""An auditor's pass over a study's records: each screening decision is made again from its evidence."""

from medquorum.collective import first_step
from medquorum.collective.course import Course, gram_of
from medquorum.collective.gram import is_positive_semidefinite
from medquorum.collective.options import AggregationOptions
from medquorum.collective.record import Opened, Record
from medquorum.collective.roster import Roster
from medquorum.collective.sites import Floats
from medquorum.errors import AuditFailed
from medquorum.ledger.study import Verdict


class Replay:
    def __init__(self, roster: Roster, options: AggregationOptions) -> None:
        self._roster, self._options = roster, options
        self.course = Course(roster, options.screen)
        self.decisions = 0

    def follow(self, step: int, verdict: Verdict, opened: Opened) -> tuple[Floats, ...]:
        """Check one step, and return the arrays that it opened."""
        record, is_open = opened.record, verdict.outcome == "opened"
        if fault := self._fault(verdict, record):
            where = f"round {verdict.round}" if verdict.round else f'"{verdict.topic}"'
            raise AuditFailed(f"step {step} of the ledger ({where}): {fault}.")
        if verdict.kind == "average" or (verdict.round and is_open):
            self.course.take(record)
        return (
            opened.arrays("<f4" if verdict.kind == "average" else "<f8") if is_open and record.shapes else ()
        )

    def _fault(self, verdict: Verdict, record: Record) -> str | None:
        is_open, seen = verdict.outcome == "opened", record.screened
        if verdict.excluded != tuple(record.excluded) or is_open != (record.problem is None):
            return "its record is not what its verdict says"
        summed = is_open and self._roster.masked and verdict.kind in ("sum", "average")
        if summed and len(record.accepted) < self._roster.least:
            return "a sum was opened over too few sites"
        if verdict.kind == "average":
            if not self.course.weights:
                self.course.start(record.weights, record.bound or 0)
            if (record.weights, record.bound) != (self.course.weights, self.course.bound):
                return "its weights or its norm bound do not follow from the rounds before"
            passed = [site for site in seen.sites if site not in seen.excluded] if seen else []
            if is_open and self._options.screen != "none" and record.accepted != passed:
                return "it accepted other sites than the screen did"
        if seen is None:
            return None
        self.decisions += 1
        gram, judge = gram_of(seen), self.course.judge if verdict.kind == "average" else first_step.flag
        again = judge(seen.sites, gram)
        if again.keys() != seen.excluded.keys() or not is_positive_semidefinite(gram):
            return f"the screen leaves out {', '.join(again) or 'nobody'}, which is not what was recorded"
        return None
