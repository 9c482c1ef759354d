"""The study file's `[aggregation]` table."""

from typing import Literal

import msgspec

ScreenName = Literal["auto", "none", "norm", "krum", "multi-krum", "median", "trimmed-mean"]


class AggregationOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    protection: Literal["masked", "open"] = "masked"
    screen: ScreenName = "auto"
    on_flag: Literal["stop", "exclude", "keep"] = "stop"
