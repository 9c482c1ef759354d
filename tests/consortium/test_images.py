import json

import pytest

from tests.consortium.hospitals import NAMES, Hospital, founded, until
from tests.images.made import class_folders
from tests.transport.network import require_server

pytest.importorskip("torch")


def test_sites_train_on_registered_folders_and_a_purge_takes_the_decoded_images(tmp_path):
    require_server()
    hospitals = [
        Hospital(tmp_path / name, name).init(class_folders(tmp_path / "scans" / name, seed=seed))
        for seed, name in enumerate(NAMES)
    ]
    with founded(tmp_path, hospitals) as consortium:
        study = consortium.start().begin('[data]\nkind = "images"\n[training]\nrounds = 2\n')
        east = hospitals[0]
        out, _ = east.export(study)
        assert json.loads((out / "results.json").read_text())["rows"] == 96
        (cached,) = east.home.folder.rglob("images/*")
        until(lambda: east.case(study).proposal.is_over)
        east("study", "purge", study)
        assert not cached.exists()
