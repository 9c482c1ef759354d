"""Which columns are features, and of what type: a pure function of the sites' offers."""

import difflib
from dataclasses import dataclass

from medquorum.data.kinds import KEYED, words_of
from medquorum.data.offers import Heading, Offer, listed, usual
from medquorum.data.options import DataOptions, fold
from medquorum.errors import InputError


@dataclass(frozen=True)
class Choice:
    measured: list[str]
    categorical: list[str]
    order: list[str]
    """All the features: as the study lists them, or else by name, since sites' files differ in order."""
    left_out: dict[str, str]
    """The reason for each column that is no feature."""
    notes: list[str]


def choose(offers: dict[str, Offer], options: DataOptions) -> Choice:
    spelled = {fold(name): name for names in options.mentioned.values() for name in names}
    categorical = set(map(fold, options.categorical))
    present = sorted({key for offer in offers.values() for key in offer.candidates})
    choice = Choice([], [], [], {}, [])
    for key in map(fold, options.features) if options.features else present:
        headings = {site: offer.candidates[key] for site, offer in offers.items() if key in offer.candidates}
        filled = {site: heading for site, heading in headings.items() if heading.kind != "empty"}
        name = spelled.get(key) or usual(heading.name for heading in headings.values())
        wanted = options.asks_for(key)
        if not wanted and (doubt := _doubt(list(filled.values()))):
            choice.left_out[name] = doubt
        elif not wanted and 2 * len(headings) <= len(offers):
            choice.left_out[name] = (
                f"it is only at {listed(headings)}. If it has another name elsewhere, map "
            )
            choice.left_out[name] += "that under [data.rename]"
        elif not filled:
            choice.left_out[name] = "it has no values"
        else:
            has_levels = key in categorical or _has_levels(name, filled)
            (choice.categorical if has_levels else choice.measured).append(name)
            choice.order.append(name)
            if lacking := [site for site in offers if site not in filled]:
                effect = "are left out" if options.missing == "drop" else "count as missing it"
                choice.notes.append(
                    f'"{name}" has no values at {listed(lacking)}, so all rows there {effect}.'
                )
            if not has_levels and KEYED.fullmatch(words_of(name)):
                choice.notes.append(
                    f'"{name}" is used as a measurement. If it holds codes, list it under data.categorical.'
                )
    return choice


def _doubt(headings: list[Heading]) -> str | None:
    if any(heading.kind == "dates" for heading in headings):
        return "it holds dates. Turn them into a number, such as an age or a length of stay"
    judges = [heading for heading in headings if heading.judged] or headings
    doubts = [heading.doubt for heading in judges if heading.doubt]
    if doubts and 3 * len(doubts) >= len(judges):
        return f"it looks like {usual(doubts)}. To use it anyway, list it under data.features"
    return None


def _has_levels(name: str, headings: dict[str, Heading]) -> bool:
    kinds = {heading.kind for heading in headings.values()}
    if "dates" in kinds:
        raise InputError(
            f'"{name}", which the study lists under data.features, holds dates. '
            "Turn them into a number, such as an age or a length of stay."
        )
    if kinds <= {"0/1", "numbers"} or kinds == {"0/1", "yes/no"}:
        return False
    if kinds <= {"text", "yes/no", "codes"} or kinds <= {"codes", "numbers", "0/1"}:
        return True
    numbers = [site for site, heading in headings.items() if heading.kind in ("0/1", "numbers")]
    words = [site for site in headings if site not in numbers]
    raise InputError(
        f'"{name}" holds numbers at {listed(numbers)}, but words at {listed(words)}.\nCode it alike at all '
        "sites, list the words under data.missing_codes, or list the column under data.categorical."
    )


def unknown_columns(offers: dict[str, Offer], options: DataOptions) -> list[str]:
    """A message for each column that the study names and no site has: most likely a slip of the pen."""
    known = {key for offer in offers.values() for key in [*offer.mentioned, *offer.candidates]}
    spelled = {key: heading.name for offer in offers.values() for key, heading in offer.candidates.items()}
    messages = []
    for option, names in options.mentioned.items():
        for name in names:
            if fold(name) not in known:
                near = difflib.get_close_matches(fold(name), sorted(spelled), n=1)
                fix = f'Did you mean "{spelled[near[0]]}"?' if near else "Correct or remove it."
                messages.append(f'Found no column "{name}", which the study names in data.{option}. {fix}')
    return messages
