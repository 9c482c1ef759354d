import json
import shutil
from pathlib import Path

import medquorum


def test_verify_prints_what_it_then_accepts(command, run):
    audit, out = medquorum.verify(run), command("verify", run).out
    assert len(audit.members) == 4
    assert all(each in out for each in [audit.head, *audit.members, *audit.members.values()])
    pins = [word for each in audit.members.values() for word in ("--fingerprint", each)]
    command("verify", run, *pins, "--head", audit.head)

    def other(digits):
        return ("1" if digits[0] == "0" else "0") + digits[1:]

    command("verify", run, "--head", other(audit.head), status=1)
    command("verify", run, "--fingerprint", other(pins[1]), *pins, status=1)


def test_verify_names_a_changed_figure(command, run):
    path = Path(shutil.copytree(run, "run"), "results.json")
    auc = json.loads(path.read_text())["metrics"]["auc"]
    path.write_text(path.read_text().replace(repr(auc), "0.99"))
    assert "results.json" in command("verify", "run", status=1).err


def test_a_folder_that_is_not_there_is_bad_input(command):
    for name in ("verify", "ledger"):
        assert "nowhere" in command(name, "nowhere", status=2).err


def test_the_ledger_is_searched_by_site_and_round(command, run):
    everything = json.loads(command("ledger", run, "--json").out)
    found = json.loads(command("ledger", run, "--json", "--site", "north", "--round", 2).out)
    assert found == [line for line in everything if (line["author"], line["round"]) == ("north", 2)] != []
    assert len(command("ledger", run, "--site", "north", "--round", 2).out.splitlines()) == len(found) + 1
    assert json.loads(command("ledger", run, "--json", "--round", 999).out) == []
