import shutil
import tempfile

import numpy as np
import polars as pl
import pytest

import medquorum
from tests.images.made import class_folders, dicom, noise, picture

pytest.importorskip("torch")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Stands in for the system's folder of temporary files."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.mark.parametrize("network", [False, True])
def test_from_class_folders_to_predictions(command, tmp_path, scratch, network):
    if network and not shutil.which("nats-server"):
        pytest.skip("needs nats-server")
    names = ["north", "st.mary", "west"]
    for seed, name in enumerate(names):
        class_folders(tmp_path / name, each=24, seed=seed)
    command("init", "north")
    study = tmp_path / "study.toml"
    assert '\npositive = ["ill"]' in study.read_text()
    study.write_text(study.read_text().replace("# rounds = 30", "rounds = 8"))
    assert "48 inputs give 48 samples" in command("check", study, "north").out
    command("simulate", study, *names, "--out", "run", *["--network", "--crash", "west@2"] * network)
    assert medquorum.verify("run").members.keys() == set(names)
    assert not list(scratch.glob("medquorum-*"))
    assert not any(b".png" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())

    dark, bright = noise(2, 20, 30, top=128)
    picture(tmp_path / "new/=b.jpg", np.dstack([bright + 100] * 3))
    dicom(tmp_path / "new/a.dcm", np.stack([dark, dark]), Modality="US")
    (tmp_path / "new/list.csv").write_text("file\na.dcm\n=b.jpg\na.dcm\n")
    command("predict", "run", "new/list.csv", "--out", "out.csv")
    written = pl.read_csv("out.csv")
    assert written.columns == ["file", "prediction", "probability"]
    assert written["file"].to_list() == ["a.dcm", "'=b.jpg", "a.dcm"]
    assert written["probability"][0] == pytest.approx(written["probability"][2])
    assert written["probability"][0] < written["probability"][1]


def test_a_bad_file_is_named_and_leaves_nothing_behind(command, tmp_path, scratch):
    path = class_folders(tmp_path / "all", each=30) / "ill/59.png"
    path.write_bytes(path.read_bytes()[:150])
    (tmp_path / "all/healthy/x.png").symlink_to(path)
    (tmp_path / "study.toml").write_text('[data]\nkind = "images"\n')
    said = command("check", "study.toml", "all", status=2).err
    assert "ill/59.png" in said
    assert "healthy/x.png" in said
    assert ".png" in command("simulate", "study.toml", "all", "--sites", 3, "--out", "run", status=2).err
    assert not (tmp_path / "run").exists()
    assert not list(scratch.glob("medquorum-*"))


def test_init_quotes_no_folder_that_is_one_patients(command, tmp_path):
    for number in range(9):
        dicom(tmp_path / f"ct/Jane Doe/{number}.dcm", noise(4, 4, dtype=np.uint16))
    command("init", "ct")
    assert "Jane" not in (tmp_path / "study.toml").read_text()


def test_images_under_a_study_of_tables_say_what_to_set(command, tmp_path):
    np.savez(tmp_path / "a.npz", images=noise(9, 8, 8), labels=np.arange(9) % 2)
    (tmp_path / "study.toml").write_text('[data]\nlabel = "label"\n')
    assert 'kind = "images"' in command("check", "study.toml", "a.npz", status=2).err


def test_a_segmentation_predicts_masks_and_their_shares(command, tmp_path):
    masks = noise(60, 16, 16, top=4) == 0
    np.savez(tmp_path / "a.npz", images=masks * np.uint8(200), masks=masks)
    code = "import torch\ndef build(channels, classes):\n    return torch.nn.Conv2d(channels, classes, 1)\n"
    (tmp_path / "pointwise.py").write_text(code)
    study = (
        '[data]\nkind = "images"\nmask = "masks"\n[model]\nname = "pointwise:build"\n[training]\nrounds = 2\n'
    )
    (tmp_path / "study.toml").write_text(study)
    command("simulate", "study.toml", "a.npz", "--sites", 3, "--out", "run")
    command("predict", "run", "a.npz", "--out", "out.csv", "--allow-code", "pointwise:build")
    drawn = medquorum.load("run", allow_code="pointwise:build").predict("a.npz")
    written = pl.read_csv("out.csv")
    assert (drawn.shape, written.columns) == (masks.shape, ["file", "share_background", "share_foreground"])
    np.testing.assert_allclose(written["share_foreground"], drawn.mean(axis=(1, 2)))
