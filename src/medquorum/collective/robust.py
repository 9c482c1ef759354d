"""Coordinate-wise rules, which read every update and so exist only under open protection."""

from collections.abc import Callable

import numpy as np

from medquorum.collective.sites import Update

COORDINATE_RULES: dict[str, Callable[[Update, int], Update]] = {
    "median": lambda updates, faults: np.median(updates, axis=0),
}
"""From a row per site, and f, to the joint update."""
