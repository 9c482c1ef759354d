"""What a training strategy needs of a model: a loss and its gradient, over one flat vector."""

from typing import Protocol

from medquorum.models.rows import Floats, Rows


class Trainable(Protocol):
    def loss(self, parameters: Floats, rows: Rows) -> float:
        """The mean loss per row, penalties included."""

    def gradient(self, parameters: Floats, rows: Rows) -> tuple[float, Floats]:
        """That loss, and its derivative by each parameter."""
