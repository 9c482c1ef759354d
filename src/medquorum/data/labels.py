"""The outcome: which rows have one, what the classes are, and each row's number."""

import difflib

import msgspec
import numpy as np

from medquorum.data.cells import Cells, Floats, Mask, keys_of, levels_of
from medquorum.data.kinds import Kind, kind_of
from medquorum.data.offers import Levels, listed, merge_levels, strangers
from medquorum.data.options import DataOptions, Outcome, fold
from medquorum.data.splits import role
from medquorum.data.tables import Table, quoted
from medquorum.errors import InputError

MAX_CLASSES = 200
ZERO_ONE = {"0": "0", "1": "1"}


def for_rows(options: DataOptions, outcome: Outcome) -> tuple[DataOptions, Outcome]:
    """In a segmentation the classes belong to pixels, and each row's label is the number 1."""
    if options.mask is None:
        return options, outcome
    return msgspec.structs.replace(options, positive=None, classes=None), "value"


def labelled(table: Table, options: DataOptions, outcome: Outcome) -> Mask:
    """The rows that have a label, and a follow-up time if the model needs one."""
    if (outcome == "event") != (options.time is not None):
        raise InputError("data.time and the cox model go together. Set both or neither.")
    if table.unit == "image" and fold(options.label) not in table.columns:
        raise InputError(
            f"{table.name} has no labels.\n"
            'Give each class a folder, save an array "labels", or list the images in a manifest.'
        )
    columns = {name: table.column(column, role(name)) for name, column in options.roles.items()}
    return columns["label"].present & columns.get("time", columns["label"]).present


def names_levels(options: DataOptions, outcome: Outcome) -> bool:
    """Whether the sites name the label's common values to each other."""
    return bool(options.cases) or (outcome == "classes" and options.classes is None)


def agree_classes(
    named: dict[str, Levels], kinds: set[Kind], options: DataOptions
) -> tuple[Levels, list[str]]:
    """The label's known values, and notes on how they are read."""
    label, known = options.label, merge_levels(named.values())
    odd = strangers(named)
    if options.cases:
        cases, known = levels_of(options.cases), known | levels_of(options.classes or [])
        if odd := [site for site in odd if not named[site].keys() & cases.keys()]:
            raise InputError(
                f'At {listed(odd)}, "{label}" has values that no other site has, and none that data.positive '
                "lists. Code the label alike at all sites, or add their word for a case to data.positive."
            )
        rest = [quoted(spelling) for key, spelling in known.items() if key not in cases]
        others = f"; {listed(rest)} {'is' if len(rest) == 1 else 'are'} not" if rest else ""
        return known, [
            f'A case is a row where "{label}" is {listed(map(quoted, cases.values()), "or")}{others}.'
        ]
    if options.classes is not None:
        known = levels_of(options.classes)
    elif kinds <= {"0/1", "yes/no", "empty"}:
        known = ({"0": "no", "1": "yes"} if kinds - {"empty"} == {"yes/no"} else ZERO_ONE) | known
    if not 2 <= len(known) <= MAX_CLASSES:
        raise InputError(
            f'"{label}" has {len(known)} class(es) that {options.min_cell} patients at one site share, and a '
            f"classifier needs 2 to {MAX_CLASSES}.\nSet data.positive or data.classes, or, if the label is a "
            'measurement, set model.name = "linear".'
        )
    spellings = list(map(quoted, known.values()))
    notes = (
        [f'At {listed(odd)}, "{label}" has no class in common with another site. Check its coding.']
        if odd
        else []
    )
    if len(known) > 2:
        notes.append(f'"{label}" has {len(known)} classes: {listed(spellings)}. For two, set data.positive.')
    elif list(known) != ["0", "1"]:
        notes.append(f'A case is a row where "{label}" is {spellings[1]}. To change that, set data.positive.')
    return known, notes


def outcomes(table: Table, options: DataOptions, outcome: Outcome, known: Levels) -> Floats:
    cells = table.columns[fold(options.label)]
    if options.cases:
        _refuse_slips(table, cells, keys_of(options.cases), known)
        return cells.among(keys_of(options.cases))[cells.codes].astype(np.float64)
    if outcome == "classes":
        places = cells.positions(list(known))
        problem = (
            f"is not among the classes ({listed(map(quoted, known.values()))}).\nCorrect it, or set "
            f"data.positive or data.classes: no site names a class that fewer than {options.min_cell} "
            "of its patients have."
        )
        table.refuse(cells, places >= len(known), problem)
        return places.astype(np.float64)
    if outcome == "event":
        places = cells.positions(list(ZERO_ONE))
        table.refuse(
            cells, places > 1, "is not 0 or 1.\nList the values that mean an event under data.positive."
        )
        return places.astype(np.float64)
    values = table.numbers(cells)
    if outcome == "count":
        problem = 'is not a count.\nCorrect it, or set model.name = "linear".'
        table.refuse(cells, (values < 0) | (values != np.round(values)), problem)
    return values


def _refuse_slips(table: Table, cells: Cells, cases: list[str], known: Levels) -> None:
    """A rare word that may well be a case must not pass as a control."""
    slips = np.isnan(cells.numbers) & ~cells.among([*cases, *known, *ZERO_ONE])
    if kind_of(cells) != "numbers":
        for text in np.flatnonzero(slips):
            slips[text] = bool(difflib.get_close_matches(cells.keys[int(text)], cases, cutoff=0.85))
    problem = (
        "may or may not be a case.\nCorrect it, or list it under data.positive, classes or missing_codes."
    )
    table.refuse(cells, slips[cells.codes], problem)


def times(table: Table, options: DataOptions) -> Floats | None:
    if options.time is None:
        return None
    cells = table.columns[fold(options.time)]
    values = table.numbers(cells)
    table.refuse(cells, values < 0, "is a negative follow-up time.\nCorrect it, or remove the row.")
    return values


def matches(table: Table, options: DataOptions, known: Levels) -> Mask:
    """Whether each of `positive`'s values is here, and last, whether a value that nobody named is."""
    if not options.cases:
        return np.zeros(1, dtype=bool)
    cells, cases = table.columns[fold(options.label)], keys_of(options.cases)
    unnamed = not cells.among([*cases, *known, "0"]).all()
    return np.array([*(cells.among([key]).any() for key in cases), unnamed])


def check_matches(found: Mask, options: DataOptions, known: Levels) -> list[str]:
    """Judge all sites' `matches`. One grade of a numbered scale may well be absent; a word is mistyped."""
    label, cases = options.label, levels_of(options.cases)
    absent = [spelling for spelling, seen in zip(cases.values(), found, strict=False) if not seen]
    notes = []
    if absent:
        message = f'data.positive lists {listed(map(quoted, absent))}, which no row has in "{label}".'
        if len(absent) == len(cases) or not all(spelling.isdigit() for spelling in absent):
            values = f" Its values include {listed(map(quoted, known.values()))}." if known else ""
            raise InputError(f"{message}{values} Correct data.positive.")
        notes.append(message)
    if found[-1]:
        notes.append(
            f'Some rows have a value of "{label}" too rare to name, and count as no case. '
            "`medquorum check` shows each site its own."
        )
    return notes
