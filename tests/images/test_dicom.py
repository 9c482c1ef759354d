"""SimpleITK is the independent reader."""

from pathlib import Path

import numpy as np
import pytest

from medquorum.data.images.listing import read_images
from medquorum.errors import InputError
from tests.images.made import dicom, noise, options, pixels_of, pydicom, series

sitk = pytest.importorskip("SimpleITK")

SHIPPED = Path(pydicom.__file__).parent / "data/test_files"
DAMAGED = {"MR_truncated", "badVR", "JPEG2000-embedded-sequence-delimiter"}
# SimpleITK refuses or misreads these, so it reads a twin that holds the same pixels.
TWINS = dict.fromkeys(["rtdose_expb", "rtdose_1frame", "rtdose_expb_1frame", "rtdose_rle_1frame"], "rtdose")
TWINS |= {f"SC_rgb_rle_{bits}bit{more}": f"SC_rgb_rle{more}" for bits in (16, 32) for more in ("", "_2frame")}


def has_pixels(path):
    return "Rows" in pydicom.dcmread(path, stop_before_pixels=True, force=True)


def their_series(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.dcm")))
def test_the_files_that_ship_with_pydicom(name):
    path = SHIPPED / f"{name}.dcm"
    if name in DAMAGED or not has_pixels(path):
        with pytest.raises(InputError, match=r"cannot be read|no DICOM image"):
            pixels_of(path)
        return
    file = pydicom.dcmread(path)
    theirs = sitk.GetArrayFromImage(sitk.ReadImage(SHIPPED / f"{TWINS.get(name, name)}.dcm"))
    ours = pixels_of(path, frame_rate=1000).transpose(0, 2, 3, 1)
    expected = theirs[: len(ours)].reshape(ours.shape).astype(float)
    if read_images(path, options()).scans[0].header.measured:
        expected *= float(file.get("DoseGridScaling", 1))
        np.testing.assert_allclose(
            ours, expected.clip(-1024) if file.Modality == "CT" else expected, rtol=1e-6
        )
    else:
        white = 255 if theirs.dtype == np.uint8 else 2**file.BitsStored - 1
        rounded = file.PhotometricInterpretation == "PALETTE COLOR"
        np.testing.assert_allclose(ours, expected / white, atol=1.01 / 255 if rounded else 1e-6)
    assert len(ours) == int(file.get("NumberOfFrames") or 1)


def test_a_real_series(public_data):
    theirs = sitk.GetArrayFromImage(their_series(public_data / "ct_dicom_series/Lung_Dx-A0002"))
    ours = pixels_of(public_data / "ct_dicom_series", size=(30, 512, 512))
    np.testing.assert_array_equal(ours[0, 0], theirs)


@pytest.mark.parametrize("plane", [(1, 0, 0, 0, 1, 0), (-1, 0, 0, 0, -1, 0), (0, 1, 0, 0, 0, -1)])
def test_a_series_and_its_nifti_copy_lie_the_same_way_up(tmp_path, plane):
    pytest.importorskip("nibabel")
    volume = noise(6, 7, 8, top=2000, dtype=np.uint16)
    theirs = their_series(series(tmp_path / "a/s", volume, plane, RescaleIntercept=-1000, RescaleSlope=2))
    sitk.WriteImage(theirs, tmp_path / "s.nii.gz")
    expected = sitk.GetArrayFromImage(sitk.DICOMOrient(theirs, "LPS"))
    for path in (tmp_path / "a", tmp_path / "s.nii.gz"):
        np.testing.assert_array_equal(pixels_of(path, size=expected.shape)[0, 0], expected)


def test_ct_keeps_its_units_whatever_window_each_file_has(tmp_path):
    units = np.array([[-1000, -600], [40, 400]], dtype=np.int16)
    lung = dicom(tmp_path / "a.dcm", units, WindowCenter=[-600, 40], WindowWidth=[1500, 400])
    shifted = dicom(
        tmp_path / "b.dcm", (units + 1024).astype(np.uint16), RescaleIntercept=-1024, RescaleSlope=1
    )
    for path in (lung, shifted):
        np.testing.assert_array_equal(pixels_of(path)[0, 0], units)
        np.testing.assert_allclose(pixels_of(path, window=(40, 400))[0, 0], [[0, 0], [0.5, 1]])
    standard = ((units - (-600 - 0.5)) / 1499 + 0.5).clip(0, 1)  # PS3.3 C.11.2.1.2.1
    np.testing.assert_allclose(pixels_of(lung, window="header")[0, 0], standard, atol=1e-6)
    with pytest.raises(InputError, match="no window of its own"):
        pixels_of(shifted, window="header")


@pytest.mark.parametrize(("bits", "dtype"), [(12, np.uint16), (8, np.uint8)])
def test_monochrome1_looks_like_its_monochrome2_twin(tmp_path, bits, dtype):
    top = 2**bits - 1
    values = noise(5, 6, top=top + 1, dtype=dtype)
    kind = {"Modality": "DX", "BitsStored": bits}
    dicom(tmp_path / "a.dcm", values, **kind)
    dicom(tmp_path / "b.dcm", top - values, PhotometricInterpretation="MONOCHROME1", **kind)
    np.testing.assert_allclose(pixels_of(tmp_path)[:, 0], [values / top] * 2, atol=1e-6)


def test_a_radiograph_takes_its_own_sigmoid_or_table(tmp_path):
    values = noise(5, 6, top=4, dtype=np.uint16)
    window = {"WindowCenter": 2, "WindowWidth": 3, "VOILUTFunction": "SIGMOID"}
    curved = pixels_of(dicom(tmp_path / "a.dcm", values, Modality="MG", **window))
    np.testing.assert_allclose(curved[0, 0], 1 / (1 + np.exp(-4 * (values - 2.0) / 3)), atol=1e-6)
    table, entries = pydicom.Dataset(), np.array([0, 10, 2000, 4095], "<u2")
    table.add_new("LUTDescriptor", "US", [4, 0, 12])
    table.add_new("LUTData", "OW", entries.tobytes())
    looked_up = pixels_of(dicom(tmp_path / "b.dcm", values, Modality="DX", VOILUTSequence=[table]))
    np.testing.assert_allclose(looked_up[0, 0], entries[values] / 4095, atol=1e-6)


def item(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return [dataset]


def test_an_enhanced_file_is_ordered_and_rescaled_frame_by_frame(tmp_path):
    volume, heights = noise(3, 4, 5, dtype=np.uint16), [5, -5, 0]
    frames = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=[0, 0, z]),
            PixelValueTransformationSequence=item(RescaleSlope=2, RescaleIntercept=z),
        )[0]
        for z in heights
    ]
    shared = item(PlaneOrientationSequence=item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]))
    path = dicom(
        tmp_path / "a.dcm",
        volume,
        PerFrameFunctionalGroupsSequence=frames,
        SharedFunctionalGroupsSequence=shared,
    )
    np.testing.assert_array_equal(pixels_of(path)[:, 0], [2.0 * volume[i] + heights[i] for i in (1, 2, 0)])


def test_a_cine_loop_is_a_video(tmp_path):
    film = np.arange(40, dtype=np.uint8)[:, None, None] * np.ones((4, 4), np.uint8)
    path = dicom(tmp_path / "a.dcm", film, Modality="US", FrameTime=50)
    assert (pixels_of(path, frame_rate=2)[:, 0, 0, 0] * 255).round().tolist() == [0, 10, 20, 30]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"SeriesInstanceUID": "1.2.4"}, "more than one series"),
        ({"ImagePositionPatient": [0, 0, 0]}, "two slices at one position"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "different planes"),
    ],
)
def test_a_folder_that_is_not_one_stack_is_refused(tmp_path, change, words):
    volume = noise(3, 4, 4, dtype=np.uint16)
    geometry = {"ImagePositionPatient": [0, 0, 9], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    dicom(series(tmp_path / "s", volume) / "extra", volume[0], **geometry | change)
    (tmp_path / "manifest.csv").write_text("file,label\ns,1\n")
    with pytest.raises(InputError, match=f'"s" .*{words}'):
        pixels_of(tmp_path, size=(4, 4), channels=1)


def test_a_file_that_makes_the_decoder_abort_is_named_and_the_next_is_read(tmp_path):
    sound = SHIPPED / "JPGExtended.dcm"
    content = bytearray(sound.read_bytes())
    content[content.rindex(b"\xff\xd8\xff") + 6] = 0  # the precision
    (tmp_path / "a.dcm").write_bytes(content)
    with pytest.raises(InputError, match="JPEG data is damaged"):
        pixels_of(tmp_path / "a.dcm")
    assert pixels_of(sound).any()


def test_a_header_that_promises_too_many_pixels_is_refused(tmp_path):
    path = dicom(tmp_path / "a.dcm", noise(4, 4), Rows=60_000, Columns=60_000)
    with pytest.raises(InputError, match="limits are"):
        pixels_of(path)


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_losslessly_compressed_signed_pixels(tmp_path, compressor):
    values = noise(1, 32, 48, top=3000, dtype=np.int16) - 1000
    image = sitk.GetImageFromArray(values)
    image.SetMetaData("0008|0060", "CT")
    sitk.WriteImage(image, str(tmp_path / "a.dcm"), useCompression=True, compressor=compressor)
    assert pydicom.dcmread(tmp_path / "a.dcm").file_meta.TransferSyntaxUID.is_compressed
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.dcm")[:, 0], values)


def test_a_deflated_file_is_measured_before_it_is_inflated(monkeypatch):
    monkeypatch.setattr("medquorum.data.images.dicom.MAX_VALUES", 1000)
    with pytest.raises(InputError, match="unpacks to more than"):
        pixels_of(SHIPPED / "image_dfl.dcm")
