import os

import pytest

from medquorum.errors import InputError
from medquorum.runtime.site import datasets
from medquorum.runtime.site.settings import Policy, read_settings
from tests.consortium.hospitals import Hospital

IDS = ["1041", "0007", "AB-012", "943 476 5919", "123456789012", "1041"]


@pytest.fixture
def north(tmp_path):
    return Hospital(tmp_path / "north", "north").init()


def kept(folder, listed):
    (folder / "data.csv").write_text("Patient ID,age\n" + "".join(f"{each},60\n" for each in IDS))
    (folder / "out.csv").write_bytes(listed if isinstance(listed, bytes) else listed.encode())
    usable = datasets.describe(folder / "data.csv", folder / "out.csv", "patient_id")[1]
    assert len(usable.table) + usable.opted_out == len(IDS)
    return set(usable.table.columns["patient id"].texts), usable.warnings


@pytest.mark.parametrize(
    ("listed", "out"),
    [
        ("patient_id\n", []),
        ("patient_id\n1041.0\n7\n555\n", ["1041", "0007"]),
        ("Patient ID\r\n ab 12\r\n\r\n9434765919\r\n".encode("utf-16"), ["AB-012", "943 476 5919"]),
        ("Opt-outs;;\n\nname;PATIENT_ID;since\nX;'0007;1041\nY;;1041\n", ["0007"]),
        ('patient_id\n"1,041"\n', ["1041"]),
    ],
)
def test_patients_who_opted_out_are_left_out_however_they_are_spelled(tmp_path, listed, out):
    assert kept(tmp_path, listed) == (set(IDS) - set(out), ())


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("patient_id\n1.23457E+11\n", "line 2.*rounded by a spreadsheet"),
        ("patient_id\n7\n1041 (by phone)\n", "line 3.*a part of it is"),
        ('patient_id\n"AB-012; 7"\n', "a part of it is"),
        ("patient_id\nMRN1041\n", "a part of it is"),
        ("1041\n7\n", "Add a header row"),
        ("AB-012\n7\n", "Put that name in its header row"),
    ],
)
def test_a_list_that_would_leave_someone_in_is_refused(tmp_path, listed, cause):
    with pytest.raises(InputError, match=cause):
        kept(tmp_path, listed)


def test_a_list_that_matches_nobody_is_warned_of(tmp_path):
    assert "Nobody on out.csv" in kept(tmp_path, "patient_id\n555\n")[1][0]


def test_keys_are_private_and_never_overwritten(north, monkeypatch):
    assert [path.stat().st_mode & 0o777 for path in (north.home.folder, north.home.key_file)] == [
        0o700,
        0o600,
    ]
    assert "never overwritten" in north("site", "init", "north", status=2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: north.home.key_file.stat().st_uid + 1)
        assert "sudo -u" in north("site", "remove-data", "cohort", status=2)
    north.home.key_file.chmod(0o640)
    assert "chmod 600" in north("site", "status", status=2)


def test_a_policy_is_never_dropped_on_the_quiet(north):
    file = north.home.settings_file
    file.write_text("\ufeff[policy]\r\nmin_cell = 10\r\n")
    assert read_settings(north.home).policy == Policy(min_cell=10)
    for text, fix in {
        "[policy]\nmin_cel = 10": 'mean "min_cell"',
        "min_cell = 10": "belongs in [policy]",
    }.items():
        file.write_text(text)
        assert fix in north("site", "status", status=2)
    file.write_text("")
    assert "no [policy]" in north("site", "status", status=2)
    file.unlink()
    assert "is missing" in north("site", "status", status=2)


def test_a_backup_needs_its_passphrase_and_a_new_folder(north, tmp_path, monkeypatch):
    backup, restored = tmp_path / "backup", Hospital(tmp_path / "restored", "north")
    monkeypatch.setenv("MEDQUORUM_PASSPHRASE", "short")
    assert "12 characters" in north("site", "backup", backup, status=2)
    monkeypatch.setenv("MEDQUORUM_PASSPHRASE", "correct horse battery")
    north("site", "backup", backup)
    assert b"north" not in backup.read_bytes()
    assert "not empty" in north("site", "restore", backup, status=2)
    assert "not a site's backup" in restored("site", "restore", north.data, status=2)
    with monkeypatch.context() as patch:
        patch.setenv("MEDQUORUM_PASSPHRASE", "incorrect horse battery")
        assert "passphrase is wrong" in restored("site", "restore", backup, status=2)
    restored("site", "restore", backup)
    assert restored("site", "status") == north("site", "status")


def test_cards_and_invitations_survive_a_windows_editor(idle):
    east, north, *_ = idle
    for file in idle.invitation, north.home.card_file:
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert "north is a member" in north("consortium", "join", idle.invitation)
    assert "member already" in east("consortium", "invite", north.home.card_file, status=2)
    north.home.card_file.write_bytes(north.home.card_file.read_bytes().replace(b'"north', b'"north '))
    assert "not as `site init` writes" in east("consortium", "invite", north.home.card_file, status=2)
    assert "`invite` wrote" in north("consortium", "join", north.home.card_file, status=2)
