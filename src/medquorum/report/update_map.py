"""A flat map of how the sites' updates lie to one another: classical scaling of their mean cosines.

Sites compare the report's bytes, so this uses only arithmetic that IEEE 754 fixes, in a fixed order. LAPACK
and BLAS differ by processor, down to the sign of an eigenvector.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from medquorum.collective.sites import Floats
from medquorum.report.results import Results

WIDTH, HEIGHT = 420, 280
LONGEST_LABEL = 18
_Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Spot:
    site: str
    x: float
    y: float
    often_out: bool
    label: str = ""
    """Empty where there is no room."""
    label_x: float = 0
    label_y: float = 0


@dataclass(frozen=True)
class UpdateMap:
    spots: list[Spot]
    agreement: dict[str, float]
    """Each site's mean cosine with the others."""
    width: int = WIDTH
    height: int = HEIGHT


def update_map(results: Results) -> UpdateMap | None:
    geometry = results.geometry
    # A site that never sent an update has no direction.
    seen = [at for at, row in enumerate(geometry.cosines) if row[at]] if geometry else []
    if geometry is None or len(seen) < 3:
        return None
    sites, cosines = [geometry.sites[at] for at in seen], np.array(geometry.cosines)[np.ix_(seen, seen)]
    across, down = flatten(cosines)
    # The floor keeps updates that are all but equal close together, as they are.
    zoom = min(WIDTH * 0.7 / max(np.ptp(across), 1), HEIGHT * 0.76 / max(np.ptp(down), 0.6))
    xs = WIDTH / 2 + zoom * (across - (across.max() + across.min()) / 2)
    ys = HEIGHT / 2 + zoom * (down - (down.max() + down.min()) / 2)
    missed = Counter(site for each in results.rounds for site in each.excluded)
    places = [
        (site, round(x, 1), round(y, 1)) for site, x, y in zip(sites, xs.tolist(), ys.tolist(), strict=True)
    ]
    taken = [(x - 6, y - 6, x + 6, y + 6) for _, x, y in places]
    spots = [
        Spot(site, x, y, 4 * missed[site] > len(results.rounds), *_label(site, x, y, taken))
        for site, x, y in sorted(places, key=lambda place: -missed[place[0]])
    ]
    agreement = {
        site: (math.fsum(row) - row[at]) / (len(row) - 1)
        for at, (site, row) in enumerate(zip(sites, cosines.tolist(), strict=True))
    }
    return UpdateMap(spots[::-1], agreement)


def flatten(cosines: Floats) -> tuple[Floats, Floats]:
    """The two leading principal coordinates of unit vectors with these cosines, by power iteration."""
    size = len(cosines)
    matrix = np.where(np.eye(size, dtype=bool), 1.0, cosines)
    means = np.array([math.fsum(row) for row in matrix]) / size
    matrix = matrix - means - means[:, None] + math.fsum(means) / size
    # Means over different rounds can give negative eigenvalues. The shift keeps those from leading.
    shift = math.sqrt(math.fsum((matrix * matrix).flat)) + 1e-12
    coordinates = []
    for stride in (0.6180339887, 0.4142135624):
        vector = np.arange(1, size + 1) * stride % 1 - 0.5
        for _ in range(400):
            vector = _times(matrix, vector) + shift * vector
            vector /= math.sqrt(math.fsum(vector * vector))
        value = max(math.fsum(vector * _times(matrix, vector)), 0)
        matrix = matrix - value * (vector * vector[:, None])
        coordinates.append(math.sqrt(value) * vector)
    return coordinates[0], coordinates[1]


def _times(symmetric: Floats, vector: Floats) -> Floats:
    # A running sum has one order, which `sum` and `@` do not promise.
    return np.asarray(np.cumsum(symmetric * vector[:, None], axis=0)[-1])


def _label(site: str, x: float, y: float, taken: list[_Box]) -> tuple[str, float, float]:
    """The text and its centre, at the first free place around the spot, which then joins `taken`."""
    text = site if len(site) <= LONGEST_LABEL else site[: LONGEST_LABEL - 1] + "\N{HORIZONTAL ELLIPSIS}"
    half = 3.3 * len(text) + 1
    beside = [(side * (half + 8), rise) for rise in (0, -12, 12) for side in (1, -1)]
    for right, lower in (*beside[:2], (0, -15), (0, 15), *beside[2:]):
        box = x + right - half, y + lower - 7, x + right + half, y + lower + 7
        clear = all(box[2] <= t[0] or t[2] <= box[0] or box[3] <= t[1] or t[3] <= box[1] for t in taken)
        if clear and box[0] >= 0 and box[2] <= WIDTH:
            taken.append(box)
            return text, round(x + right, 1), round(y + lower, 1)
    return "", 0, 0
