"""The study file's `[aggregation]` table."""

from typing import Annotated, Literal

import msgspec

ScreenName = Literal["auto", "none", "norm", "krum", "multi-krum", "median", "trimmed-mean"]


class AggregationOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    protection: Literal["masked", "open"] = "masked"
    screen: ScreenName = "auto"
    on_flag: Literal["stop", "exclude", "keep"] = "stop"
    deadline: Annotated[float, msgspec.Meta(ge=1, le=7 * 86400)] = 600
    """Seconds that a site which has done its part of a phase waits for the others, in a consortium."""
