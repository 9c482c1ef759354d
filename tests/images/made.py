"""Image files made for a test, and the shortest way from one to its pixels."""

import numpy as np
import pytest

from medquorum.data.images.cache import decode
from medquorum.data.images.listing import read_images
from medquorum.data.images.pixels import Pixels
from medquorum.data.options import DataOptions

Image = pytest.importorskip("PIL.Image")
pydicom = pytest.importorskip("pydicom")

AXIAL = (1, 0, 0, 0, 1, 0)


def options(**given):
    return DataOptions(kind="images", **given)


def noise(*shape, seed=0, top=256, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def pixels_of(path, size=None, channels=None, **given):
    """At the file's own size and channels, unless others are given."""
    whole = size is not None and len(size) == 3
    images = read_images(path, options(volumes="whole" if whole else "slices"))
    header = images.scans[0].header
    size, channels = size or header.size[1:], channels or header.channels
    pixels = Pixels(size, channels, measured=header.measured, axial=whole, **given)
    return decode(images, pixels).batch(slice(None))


def picture(path, values, **saving):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, **saving)
    return path


def dicom(path, values, **fields):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    file.Modality, file.PatientID = "CT", "P1"
    photometric = fields.pop("PhotometricInterpretation", "MONOCHROME2")
    file.set_pixel_data(values, photometric, fields.pop("BitsStored", 8 * values.itemsize))
    for key, value in fields.items():
        setattr(file, key, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def series(folder, volume, plane=AXIAL, **fields):
    """File names and instance numbers both contradict the positions."""
    normal = np.cross(plane[:3], plane[3:])
    for name, place in enumerate(np.random.default_rng(1).permutation(len(volume))):
        geometry = {
            "ImageOrientationPatient": list(plane),
            "ImagePositionPatient": list(2.0 * place * normal),
        }
        dicom(
            folder / f"IM{name}",
            volume[place],
            InstanceNumber=name,
            PixelSpacing=[1, 1],
            **geometry,
            **fields,
        )
    return folder


def class_folders(root, each=12, side=16, seed=0):
    """Ill images are brighter."""
    for number in range(2 * each):
        ill = number % 2
        values = noise(side, side, seed=1000 * seed + number, top=128) + np.uint8(100 * ill)
        picture(root / ("ill" if ill else "healthy") / f"{number}.png", values)
    return root
