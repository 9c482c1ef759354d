"""A regression's coefficients, as they are reported."""

import msgspec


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
