"""A running summary of the screened rounds, for the report."""

import math

import numpy as np

from medquorum.collective.screens import Judged, row_sums
from medquorum.collective.sites import Geometry


class Survey:
    def __init__(self, sites: tuple[str, ...]) -> None:
        self._sites = sites
        self._cosines = np.zeros((len(sites), len(sites)))
        self._meetings = np.zeros_like(self._cosines)
        self._pushes = np.zeros(len(sites))

    def add(self, judged: Judged, *, opened: bool) -> None:
        """Take in one Gram matrix. `opened` says whether the model moved by the accepted updates."""
        seen = judged.evidence
        places = [self._sites.index(site) for site in seen.sites]
        self._cosines[np.ix_(places, places)] += seen.cosines
        self._meetings[np.ix_(places, places)] += np.outer(seen.lengths > 0, seen.lengths > 0)
        weights = seen.weights * [site not in judged.excluded for site in seen.sites]
        if opened and weights.any():
            # The step's squared length is the sum, over sites, of each weighted update's part along it.
            weights = weights / math.fsum(weights)
            self._pushes[places] += weights * row_sums(seen.gram * weights)

    def geometry(self) -> Geometry:
        """A site that on balance pulled against the joint model's movement has a share of 0."""
        if not self._meetings.any():
            return Geometry([], [], {})
        cosines = self._cosines / np.maximum(self._meetings, 1)
        pushes = np.maximum(self._pushes, 0)
        total = math.fsum(pushes)
        shares = dict(zip(self._sites, (pushes / total).tolist(), strict=True)) if total else {}
        return Geometry(list(self._sites), cosines.tolist(), shares)
