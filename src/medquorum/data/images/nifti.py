"""NIfTI volumes, in their own unit. A fourth axis holds channels."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from medquorum.data.images.orientation import upright
from medquorum.data.images.pixels import Pixels
from medquorum.data.images.scan import Header, Raw, Unusable

TO_DICOM = np.array([-1, -1, 1])  # NIfTI's x and y run the other way


def header(paths: Sequence[Path]) -> Header:
    image: Any = nibabel.load(paths[0])
    if image.get_data_dtype().kind not in "iuf":
        raise Unusable("holds colours or complex numbers. Save one real number a voxel")
    depth, height, width, channels = _arranged(np.broadcast_to(False, image.shape), image).shape
    return Header((depth, height, width), channels, measured=True)


def read(paths: Sequence[Path], pixels: Pixels, *, mask: bool) -> Raw:
    image: Any = nibabel.load(paths[0], mmap=False)
    return Raw(_arranged(image.get_fdata(dtype=np.float32), image))


def _arranged(values: NDArray[Any], image: Any) -> NDArray[Any]:
    values = values.reshape(*(*values.shape, 1, 1)[:3], math.prod(values.shape[3:]))
    if not (image.header["sform_code"] or image.header["qform_code"]):
        return values.transpose(2, 1, 0, 3)
    return upright(values, image.affine[:3, :3].T * TO_DICOM)
