"""One round of averaging: from floats to the ring, through the protection, and back."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from medquorum.collective import masked, ring, shown
from medquorum.collective.course import ROOM, Course
from medquorum.collective.job import Excuse, Job
from medquorum.collective.options import ScreenName
from medquorum.collective.record import Screened
from medquorum.collective.robust import COORDINATE_RULES
from medquorum.collective.sites import Floats, Update
from medquorum.collective.step import Step

TOO_SMALL = "it has too few patients to send an update"


async def average(
    step: Step,
    course: Course,
    screen: ScreenName,
    names: Sequence[str],
    update: Callable[[], Update | Excuse],
) -> NDArray[np.float32]:
    """A site's vector is its update times its weight. Weights sum to one, so no sum can wrap."""
    record, weights, size, room = step.record, course.weights, course.size, ROOM * course.bound
    record.weights, record.bound, record.shapes = dict(weights), course.bound, [(size,)]
    scale, unscreened = ring.UNIT / room, screen == "none"

    def make() -> ring.Vector | Excuse:
        values = update()
        if isinstance(values, Excuse):
            return values
        if values.shape != (size,):
            raise ValueError(f"an update must have {size} values in one row")
        with np.errstate(over="ignore", invalid="ignore"):
            length = math.sqrt(values @ values)
        if not math.isfinite(length):
            return Excuse("not finite")
        shrink = room / max(length, room)
        values = np.append(values, values.dtype.type(length)) if unscreened else values
        return ring.encode_update(values, scale * weights[step.me] * shrink)

    def judge(sites: tuple[str, ...], products: Floats) -> dict[str, str]:
        scales = np.array([scale * weights[site] for site in sites])
        gram = products / np.outer(scales, scales)
        record.screened = Screened(sites, gram.tobytes(), course.judge(sites, gram))
        return record.screened.excluded

    sites = tuple(site for site in names if site in weights)
    job = Job(sites, size + unscreened, 1, make, everyone=False, judge=None if unscreened else judge)
    if step.roster.masked:
        total = await masked.private_sum(step, job)
    else:
        vectors = await shown.open_vectors(step, job)
        if screen in COORDINATE_RULES:
            rows = np.stack([_to_floats(vector, scale * weights[site]) for site, vector in vectors.items()])
            return COORDINATE_RULES[screen](rows, step.roster.faults).astype(np.float32)
        total = ring.combine(list(vectors.values()))
    mean = _to_floats(total, scale * math.fsum(weights[site] for site in record.accepted))
    if unscreened:
        record.length = float(mean[-1])
    return mean[:size]


def _to_floats(vector: ring.Vector, scale: float) -> NDArray[np.float32]:
    return np.multiply(ring.signed(vector), np.float32(1 / scale), dtype=np.float32)
