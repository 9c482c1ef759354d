"""The study file's `[model]` table."""

from typing import Annotated, Literal

import msgspec

ModelName = Literal["logistic", "linear", "poisson", "cox", "mlp"]
Outcome = Literal["classes", "value", "count", "event"]

_OUTCOMES: dict[ModelName, Outcome] = {
    "logistic": "classes",
    "linear": "value",
    "poisson": "count",
    "cox": "event",
    "mlp": "classes",
}


class ModelOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: ModelName = "logistic"
    l2: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 0.0
    """Adds l2 / 2 times the squared standardised coefficients to the mean loss per row."""
    site_effects: Literal["fixed", "none"] = "fixed"
    hidden: tuple[Annotated[int, msgspec.Meta(ge=1, le=4096)], ...] = (64, 64)

    @property
    def outcome(self) -> Outcome:
        return _OUTCOMES[self.name]
