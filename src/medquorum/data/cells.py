"""What a cell means: a number, a level or nothing. Each distinct text of a column is read once."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from medquorum.data.options import Value

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# "None" and "unknown" are absent on purpose: in hospital data they are often answers.
BLANKS = ["", "?", ".", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n", "--", "#n/a"]
BLANKS += ["#null!", "#div/0!", "#value!", "#num!", "#ref!"]
DASHES = ["-", "\N{EN DASH}", "\N{EM DASH}"]
FLAGS = {"yes": "1", "no": "0", "true": "1", "false": "0"}
WHOLE_DIGITS = 1e15  # a float tells whole numbers apart only below this


def _reading(text: pl.Expr, mark: str, group: str) -> pl.Expr:
    """The number that `text` is if `mark` is the decimal mark."""
    groups = f"[{group} '\N{RIGHT SINGLE QUOTATION MARK}]"
    whole = rf"([0-9]*|[1-9][0-9]{{0,2}}({groups}[0-9]{{3}})+)"
    fits = text.str.contains(rf"^[+-]?{whole}([{mark}][0-9]*)?([eE][+-]?[0-9]+)?$")
    number = text.str.replace_all(groups, "").str.replace(mark, ".", literal=True)
    return pl.when(fits).then(number.cast(pl.Float64, strict=False))


@dataclass(frozen=True, eq=False)
class Cells:
    """One column. Row i holds `texts[codes[i]]`, and the other arrays run parallel to `texts`."""

    name: str
    codes: NDArray[np.uint32]
    texts: pl.Series
    by_point: Floats
    """Each text as a number with a decimal point, or NaN."""
    by_comma: Floats
    mark: str | None = None
    """The decimal mark, where it is known."""
    missing_codes: tuple[Value, ...] = ()

    @classmethod
    def read(cls, name: str, cells: pl.Series) -> Self:
        cells = cells.fill_null("")
        distinct = cells.unique(maintain_order=True)
        codes = cells.cast(pl.Enum(distinct)).to_physical().to_numpy().astype(np.uint32)
        texts = distinct.str.normalize("NFC").str.replace_all(r"\s+", " ").str.strip_chars(" \u200b\ufeff")
        text = pl.first().str.replace("\N{MINUS SIGN}", "-", literal=True)
        both = texts.to_frame().select(point=_reading(text, ".", ","), comma=_reading(text, ",", "."))
        return cls(name, codes, texts, both["point"].to_numpy(), both["comma"].to_numpy())

    def take(self, rows: Ints) -> Self:
        """These rows, with no trace of the others' values."""
        own = self.codes[rows]
        kept, codes = np.unique(own, return_inverse=True) if len(self.texts) > len(rows) else _used(own)
        return replace(
            self,
            codes=codes.astype(np.uint32),
            texts=self.texts.gather(kept),
            by_point=self.by_point[kept],
            by_comma=self.by_comma[kept],
        )

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some cell proves to be in use."""
        point, comma = ~np.isnan(self.by_point), ~np.isnan(self.by_comma)
        return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}

    @cached_property
    def doubtful(self) -> Mask:
        """1.234 or 1,234 with nothing to say which mark is the decimal one."""
        differ = (self.by_point < self.by_comma) | (self.by_point > self.by_comma)
        return differ & (self.mark is None)

    @cached_property
    def numbers(self) -> Floats:
        first, second = (self.by_comma, self.by_point) if self.mark == "," else (self.by_point, self.by_comma)
        return np.where(np.isnan(first), second, first) + 0.0  # adding zero turns -0.0 into 0.0

    @cached_property
    def spellings(self) -> list[str]:
        """Each text as a level is shown: a number in its shortest form, a word as it was written."""
        spellings, plain = self.texts, (np.abs(self.numbers) < WHOLE_DIGITS) & ~self.doubtful
        if plain.any():
            shortest = pl.Series(self.numbers).cast(pl.String).str.strip_suffix(".0")
            spellings = shortest.zip_with(pl.Series(plain), spellings)
        return spellings.to_list()

    @cached_property
    def keys(self) -> list[str]:
        """Equal for all spellings of one level. A list, since polars is slow to start on a few values."""
        return [FLAGS.get(key, key) for key in map(str.lower, self.spellings)]

    @cached_property
    def blank(self) -> Mask:
        codes = keys_of(self.missing_codes)
        if not codes and not np.isnan(self.numbers).any():
            return np.zeros(len(self.texts), dtype=bool)
        # Beside "+", a dash is a negative finding.
        return self.among([*BLANKS, *([] if "+" in self.keys else DASHES), *codes])

    @property
    def present(self) -> Mask:
        """For each row, whether it has a value."""
        return ~self.blank[self.codes]

    @cached_property
    def is_flag(self) -> bool:
        """Whether all values are 0 and 1, or words for them."""
        numbers = self.numbers[~self.blank]
        if ((numbers < 0) | (numbers > 1)).any():
            return False
        return bool((self.among(["0", "1"]) | self.blank).all())

    def among(self, keys: Iterable[str]) -> Mask:
        return np.fromiter(map(set(keys).__contains__, self.keys), dtype=bool)

    def matching(self, pattern: re.Pattern[str]) -> Mask:
        return np.fromiter((pattern.fullmatch(key) is not None for key in self.keys), dtype=bool)

    def positions(self, keys: list[str]) -> Ints:
        """For each row, the place of its level among `keys`: len(keys) for any other, one more if blank."""
        place = {key: number for number, key in enumerate(keys)}
        places = np.fromiter((place.get(key, len(keys)) for key in self.keys), dtype=np.int64)
        return np.where(self.blank, len(keys) + 1, places)[self.codes]

    def ranks(self) -> Ints:
        """For each row, a number from 0 up that is equal for equal levels, whatever the rows' order."""
        return self.key_ranks[self.codes]

    @cached_property
    def key_ranks(self) -> Ints:
        return pl.Series(self.keys, dtype=pl.String).rank("dense").to_numpy().astype(np.int64) - 1


def _used(codes: NDArray[np.uint32]) -> tuple[Ints, Ints]:
    """np.unique with its inverse, but no sorting: quicker where few values repeat often."""
    used = np.bincount(codes) > 0
    return np.flatnonzero(used), (np.cumsum(used) - 1)[codes]


def levels_of(values: Iterable[Value]) -> dict[str, str]:
    """The key and spelling of each value that a study names, read as a file's cell would be."""
    texts = [str(value) for value in values]
    if not texts:
        return {}
    cells = replace(Cells.read("", pl.Series(texts)), mark=".")
    return dict(zip(cells.keys, cells.spellings, strict=True))


def keys_of(values: Iterable[Value]) -> list[str]:
    return list(levels_of(values))
