"""The data sets that a site has registered under names, and the patients who have opted out of them."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from medquorum.data.cells import Cells
from medquorum.data.images.listing import read_data, read_either
from medquorum.data.images.source import Images
from medquorum.data.options import DataOptions, fold
from medquorum.data.splits import patients_of
from medquorum.data.tables import Table, read_table
from medquorum.errors import InputError
from medquorum.runtime.site.home import Home, read_json, write_whole

_ROUNDED = re.compile(r"\d([.,]\d+)?e\+\d+")  # What a spreadsheet makes of a long number.
_PARTS = re.compile(r"[^\s,;|]+"), re.compile(r"[^\W_]+"), re.compile(r"\d+")


class Dataset(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    opt_out: str | None = None
    """A table of the patients whose rows no study may use."""
    patient: str | None = None
    """The column that names a patient, here and in that table."""


class Usable(NamedTuple):
    table: Table
    opted_out: int = 0
    """How many more rows there are."""
    warnings: tuple[str, ...] = ()


class _Registry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    datasets: dict[str, Dataset] = {}
    format: Literal[1] = 1


def registered(home: Home) -> dict[str, Dataset]:
    return (read_json(home.datasets_file, _Registry) or _Registry()).datasets


def describe(path: Path, opt_out: Path | None, patient: str | None) -> tuple[Dataset, Usable]:
    """A data set that can be read."""
    if opt_out and not patient:
        raise InputError("--opt-out needs --patient.\nName the column that both files have.")
    dataset = Dataset(str(path.absolute()), str(opt_out.absolute()) if opt_out else None, patient)
    return dataset, read(dataset)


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


def read(dataset: Dataset, options: DataOptions | None = None) -> Usable:
    """The rows that studies may use, as the study with these `options` reads them."""
    table = read_either(Path(dataset.path)) if options is None else read_data(dataset.path, options)
    if dataset.patient is None:
        return Usable(table)
    why, fix = "is registered as naming the patient", "Put that name in its header row"
    own = table.column(dataset.patient, why, fix)
    if dataset.opt_out is None:
        return Usable(table)
    table.refuse(own, ~own.present, "names no patient, so the opt-out list cannot be applied.\nFill it in.")
    listing = read_table(dataset.opt_out)
    listed = listing.column(dataset.patient, why, fix)
    patients, entries = _spellings(table, own), _spellings(listing, listed)
    known = set().union(*patients)
    unclear = [
        known.isdisjoint(entry) and not known.isdisjoint(_parts(text))
        for entry, text in zip(entries, listed.texts, strict=True)
    ]
    listing.refuse(
        listed,
        np.array(unclear, dtype=bool)[listed.codes],
        f"is no patient of {table.name}, but a part of it is.\nPut one on each line, spelled as there.",
    )
    refusing = set().union(*entries)
    out = np.array([not refusing.isdisjoint(each) for each in patients], dtype=bool)[own.codes]
    warning = f"Nobody on {listing.name} is in {table.name}. Check that both use the same identifiers."
    return Usable(table.where(~out), int(out.sum()), (warning,) if refusing and not out.any() else ())


def _plain(text: str) -> str:
    """Lists and exports differ in case, spacing, dashes and leading zeros. In doubt, a row stays out."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"[\W_]", "", text.casefold()))


def _parts(text: str) -> set[str]:
    return {_plain(part) for pattern in _PARTS for part in pattern.findall(text)}


def _spellings(table: Table, cells: Cells) -> list[set[str]]:
    texts = cells.texts.to_list()
    rounded = np.array([bool(_ROUNDED.fullmatch(text.lower())) for text in texts], dtype=bool)
    table.refuse(
        cells, rounded[cells.codes], "was rounded by a spreadsheet.\nExport that column again, as text."
    )
    return [{_plain(text), _plain(key)} - {""} for text, key in zip(texts, cells.keys, strict=True)]


def miscounts_patients(dataset: Dataset, table: Table, options: DataOptions) -> bool:
    """Whether a study would take one patient's rows for several patients, and so get round `min_cell`."""
    if isinstance(table, Images):  # Their headers may name the patients, whatever was registered.
        own = table.columns[fold(dataset.patient or table.implied["patient"])].ranks()
        used = patients_of(table.as_studied(options.rename, {}, None), options)
        return len(np.unique(np.column_stack([own, used]), axis=0)) > len(np.unique(own))
    if dataset.patient is None:
        return False
    key = fold(dataset.patient)
    studied = {fold(old): fold(new) for old, new in options.rename.items()}.get(key, key)
    return studied != fold(options.patient or "") and len(np.unique(table.columns[key].ranks())) < len(table)
