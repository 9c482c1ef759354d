"""Run folders of each format, on made-up patients, must verify and predict in every later release.

Never write these files again. A change that breaks this test needs a new format, and must read the old.
"""

import tarfile
from pathlib import Path

import polars as pl
import pytest

import medquorum

HEADS = {
    "exact": "588b5114cfc9f7c090fba9be9566346fe104c86c1982f46f9466db2f66ef31da",
    "averaging": "34fcafb460746fbcde77e57a1de6406c05f256c3b03570bcabad2a57b3ad4f5b",
}


@pytest.mark.parametrize(
    ("run", "column", "value"),
    [("exact", "prediction", 0.77162787), ("averaging", "probability", 0.71035889)],
)
def test_a_run_folder_of_format_1_opens(run, column, value, tmp_path):
    with tarfile.open(Path(__file__).with_name("runs-format-1.tar.xz")) as stored:
        stored.extractall(tmp_path, filter="data")
    assert medquorum.verify(tmp_path / run).head == HEADS[run]
    patient = pl.DataFrame({"age": [70.0], "ward": ["b"]})
    assert medquorum.load(tmp_path / run).columns(patient)[column] == pytest.approx([value])
