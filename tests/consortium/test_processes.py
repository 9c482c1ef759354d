import json
import re
import shlex
import tomllib
from pathlib import Path

import msgspec
import polars as pl
import pytest

from medquorum.runtime.site.settings import Settings
from tests.consortium.hospitals import (
    EXACT,
    NAMES,
    Hospital,
    averaging,
    command,
    estimates,
    founded,
    patients,
    until,
)
from tests.transport.network import require_server

GUIDE = (Path(__file__).parents[2] / "docs/hospital-it.md").read_text()
HEART = (
    '[data]\nlabel = "num"\npositive = [1, 2, 3, 4]\ncategorical = ["cp"]\nmissing_codes = { chol = [0] }\n'
)


def examples(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)


def test_the_guides_settings_are_valid():
    for example in examples("toml"):
        assert msgspec.convert(tomllib.loads(example), Settings) != Settings()


@pytest.mark.parametrize("data", ["generated", "heart_disease"])
def test_four_processes_follow_the_guide_to_the_embedded_runs_coefficients(
    data, tmp_path, monkeypatch, request
):
    require_server()
    text, tables = EXACT, [patients(name).write_csv().encode() for name in NAMES]
    if data == "heart_disease":
        files = sorted((request.getfixturevalue("public_data") / data).glob("*.csv"))
        text, tables = HEART, [file.read_bytes() for file in files]
    hospitals = [Hospital(tmp_path / name, name, apart=True) for name in NAMES]
    for hospital, table in zip(hospitals, tables, strict=True):
        hospital.data.write_bytes(table)
    east, north, *rest = hospitals
    for hospital in east, *rest:
        hospital.init(hospital.data)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEDQUORUM_HOME", str(north.home.folder))
    monkeypatch.setenv("MEDQUORUM_PASSPHRASE", "correct horse battery")
    Path("heart.csv").write_bytes(north.data.read_bytes())
    patients("stays").with_columns(patient_id=pl.int_range(150)).write_csv("stays.csv")
    Path("opted-out.csv").write_text("patient_id\n7\n")
    first, *later = [[shlex.split(line)[1:] for line in block.splitlines()] for block in examples("sh")]
    init, join, run, show, approve = first

    command(*init)
    with founded(tmp_path, hospitals, replicas=3, joining=rest) as consortium:
        command(*join)
        assert run == ["site", "run"]  # As `start` does.
        study = consortium.start().propose(f'name = "heart"\n{text}', "--data", "heart")
        until(lambda: north.case(study))
        command(*show)
        command(*approve)
        for hospital in east, *rest:
            hospital.approve(study, "--data", "cohort")
        folders, heads = zip(*(each.export(study) for each in hospitals), strict=True)
        until(lambda: north.case(study).proposal.head == heads[0])
        for block in later:
            for arguments in block:
                command(*arguments)
        expected = estimates(consortium.embedded(text, tmp_path / "embedded"))
        north.process.terminate()
        assert north.process.wait() == 0
    assert len(set(heads)) == 1
    for folder in *folders, Path("heart-run"):
        assert estimates(folder) == pytest.approx(expected, rel=1e-9)


def test_a_networked_simulation_survives_a_crash_with_the_same_model(tmp_path):
    require_server()
    study, files = tmp_path / "study.toml", [tmp_path / f"{name}.csv" for name in NAMES]
    study.write_text(averaging(3))
    for file in files:
        patients(file.stem).write_csv(file)
    command("simulate", study, *files, "--out", tmp_path / "embedded")
    said = command("simulate", study, *files, "--out", tmp_path / "run", "--network", "--crash", "east@2")
    assert "east was killed in round 2" in said
    command("verify", tmp_path / "run")
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert (results["transport"], results["restarts"]) == ("nats", {"east": 1})
    assert estimates(tmp_path / "run") == estimates(tmp_path / "embedded")
