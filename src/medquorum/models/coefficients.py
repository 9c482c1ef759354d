"""A regression's coefficients, as they are reported."""

import math
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Protocol

import msgspec

from medquorum.models.families import FAMILIES
from medquorum.models.fitted import Fitted

MAX_LOG_RATIO = 100.0


class Coefficient(msgspec.Struct, frozen=True):
    """In the column's own units. Intervals are at 95%. What the fit cannot give is None."""

    estimate: float
    std_error: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None


class Standardised(Protocol):
    """A term whose column of x is (raw - centre) / scale."""

    @property
    def name(self) -> str: ...
    @property
    def centre(self) -> float: ...
    @property
    def scale(self) -> float: ...


def names(terms: Sequence[Standardised], classes: Sequence[str]) -> list[str]:
    """For each output, the intercept and then the terms."""
    plain = ["intercept", *(term.name for term in terms)]
    return [f"{each}:{name}" for each in classes[1:] for name in plain] if len(classes) > 2 else plain


def ratio(log_ratio: float) -> float | None:
    """The exponential. Decimal arithmetic gives the same digits on every processor, as libm does not."""
    return float(Decimal(log_ratio).exp(Context(prec=20))) if abs(log_ratio) < MAX_LOG_RATIO else None


def in_own_units(
    fitted: Fitted, terms: Sequence[Standardised], classes: Sequence[str]
) -> dict[str, Coefficient]:
    """A regression's estimates and ratios, to the same digits on every processor."""
    [(weight, bias)] = fitted.layers
    has_ratios = FAMILIES[fitted.name].ratio_name is not None
    rows: list[Coefficient | None] = []
    for weights, intercept in zip(weight.tolist(), bias.tolist(), strict=True):
        slopes = [each / term.scale for each, term in zip(weights, terms, strict=True)]
        shift = math.fsum(slope * term.centre for slope, term in zip(slopes, terms, strict=True))
        rows.append(None if fitted.name == "cox" else Coefficient(intercept - shift))
        rows += [Coefficient(slope, ratio=ratio(slope) if has_ratios else None) for slope in slopes]
    return {name: row for name, row in zip(names(terms, classes), rows, strict=True) if row}
