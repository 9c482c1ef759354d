"""A study's rules, fed by hand."""

from collections import Counter

from medquorum.ledger import archive
from medquorum.ledger.history import History
from medquorum.ledger.messages import Block, Certified, Entry, Vote
from medquorum.ledger.study import Attest, Charter, Say, StudyRules, Terms, Verdict
from tests.ledger.club import identity

SITES = {name: identity(name) for name in "abcd"}
CHARTER = Charter(tuple(site.card for site in SITES.values()), "0" * 64)
COMMIT, SUM = Terms("commit", 3), Verdict("sum", "totals")


class Script:
    def __init__(self):
        self.rules = StudyRules(CHARTER)
        self.history, self.finals, self._seqs = History(self.rules), [], Counter()

    def block(self, names, body):
        """Finalise a block in which these sites say this. Returns why each was rejected."""
        history = self.history
        self._seqs.update(names)
        entries = [Entry.sign(SITES[name], history.ledger, self._seqs[name], body, None) for name in names]
        block = Block(history.height + 1, history.head, tuple(entries))
        votes = [
            Vote.sign(SITES[name], history.ledger, "commit", 0, block.height, block.hash) for name in "abc"
        ]
        self.finals.append(Certified(block, tuple(votes)))
        return history.extend(block)


def one_step():
    script = Script()
    script.block("abcd", Say(1, 0, COMMIT))
    script.block("a", Say(1, 0, COMMIT))
    script.block("abcd", Attest(1, 0, SUM))
    return script


def archived(script):
    history = History(StudyRules(CHARTER))
    return [line for final in script.finals for line in archive.lines(history, final)]


def audited(lines):
    history = History(StudyRules(CHARTER))
    list(archive.follow(history, "ledger.jsonl", enumerate(lines, 2)))
    return history
