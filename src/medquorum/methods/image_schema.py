"""Sites agree on one size, channels and scale for their images, and each decodes its own."""

from dataclasses import replace

import msgspec
import numpy as np

from medquorum.collective.sites import Sites
from medquorum.data.cells import Floats, Ints
from medquorum.data.images import shapes
from medquorum.data.images.cache import Stack, decode, refuse_faults
from medquorum.data.images.source import Images
from medquorum.data.offers import listed
from medquorum.data.options import DataOptions

APART = 4  # a spread this many times off the others' suggests another bit depth or unit


async def agree_shape(sites: Sites, images: Images, patient: Ints, options: DataOptions) -> Stack:
    refuse_faults(images)
    own = shapes.offer(images, patient, options)
    offers = await sites.gather(own, shapes.Shape, "image size that several patients share")
    return decode(images, shapes.settle(offers, options))


async def agree_scale(sites: Sites, stack: Stack, can_tell: bool, notes: list[str]) -> Stack:
    """Standardise by pooled moments. A site `can_tell` that it differs if it has enough patients."""
    (count,), sums = await sites.sum([[len(stack)], stack.sums], "totals of pixel values")
    mean, spread = _moments(sums, count)
    apart = False
    if can_tell and len(stack) < count:
        (own_mean, own), (rest_mean, rest) = (
            [each.mean() for each in _moments(*part)]
            for part in ((stack.sums, len(stack)), (sums - stack.sums, count - len(stack)))
        )
        apart = bool(max(own, rest, 2 * abs(own_mean - rest_mean)) > APART * min(own, rest))
    (flags,) = await sites.sum([[apart and site == sites.name for site in sites.names]], "warnings on pixels")
    if odd := [site for site, flag in zip(sites.names, flags, strict=True) if flag]:
        notes.append(
            f"At {listed(odd)}, pixel values seem to be on another scale than elsewhere. "
            "Check the bit depth, and data.window."
        )
    scale = np.where(spread > 1e-6 * np.abs(mean), spread, 1.0)
    pixels = msgspec.structs.replace(stack.pixels, mean=tuple(mean.tolist()), scale=tuple(scale.tolist()))
    size = " x ".join(map(str, pixels.size))
    notes.append(f"Images are read at {size} pixels, in {pixels.channels} channel(s).")
    return replace(stack, pixels=pixels)


def _moments(sums: Floats, count: float) -> tuple[Floats, Floats]:
    mean, square = sums / count
    return mean, np.sqrt(np.maximum(square - mean * mean, 0))
