"""The data sets that a site has registered under names, and the patients who have opted out of them."""

import re
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from medquorum.data.cells import Cells
from medquorum.data.tables import Table, read_table
from medquorum.errors import InputError
from medquorum.runtime.site.home import Home, read_json, write_whole


class Dataset(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    opt_out: str | None = None
    """A table of the patients whose rows no study may use."""
    patient: str | None = None
    """The column that names a patient, in both."""


class _Registry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    datasets: dict[str, Dataset] = {}
    format: Literal[1] = 1


def registered(home: Home) -> dict[str, Dataset]:
    return (read_json(home.datasets_file, _Registry) or _Registry()).datasets


def describe(path: Path, opt_out: Path | None, patient: str | None) -> tuple[Dataset, int, int]:
    """A data set that can be read, with how many of its rows are in and how many opted out."""
    if (opt_out is None) != (patient is None):
        raise InputError(
            "--opt-out and --patient go together.\nName the list, and the column that it matches."
        )
    dataset = Dataset(str(path.absolute()), str(opt_out.absolute()) if opt_out else None, patient)
    table, opted_out = read(dataset)
    return dataset, len(table), opted_out


def register(home: Home, name: str, dataset: Dataset) -> None:
    known = registered(home)
    if known.get(name, dataset) != dataset:
        raise InputError(
            f'the name "{name}" is taken by {known[name].path}.\n'
            "Choose another, or first run `medquorum site remove-data`."
        )
    write_whole(home.datasets_file, _Registry({**known, name: dataset}))


def unregister(home: Home, name: str) -> None:
    find(home, name)
    write_whole(home.datasets_file, _Registry({k: v for k, v in registered(home).items() if k != name}))


def find(home: Home, name: str) -> Dataset:
    known = registered(home)
    if name not in known:
        has = f"It has {', '.join(known)}. Choose one with --data, or register" if known else "Register"
        raise InputError(f'this site has no data set "{name}".\n{has} it with `medquorum site add-data`.')
    return known[name]


def read(dataset: Dataset) -> tuple[Table, int]:
    """The rows that studies may use, and how many more belong to patients who opted out."""
    table = read_table(dataset.path)
    if dataset.opt_out is None or dataset.patient is None:
        return table, 0
    why, fix = "the opt-out list is matched on", "Put that name in its header row"
    listed = read_table(dataset.opt_out).column(dataset.patient, why, fix)
    own = table.column(dataset.patient, why, fix)
    table.refuse(own, ~own.present, "names no patient, so the opt-out list cannot be applied.\nFill it in.")
    refusing = set().union(*_spellings(listed))
    out = np.array([not refusing.isdisjoint(each) for each in _spellings(own)], dtype=bool)[own.codes]
    return table.where(~out), int(out.sum())


def _spellings(cells: Cells) -> list[set[str]]:
    """Lists and exports differ in case, spacing, dashes and leading zeros. In doubt, a row stays out."""
    pairs = zip(cells.texts.to_list(), cells.keys, strict=True)
    return [{re.sub(r"[\W_]", "", text.casefold()).lstrip("0") for text in pair} for pair in pairs]
