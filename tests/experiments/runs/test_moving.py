"""Projects that are renamed or copied, and run folders that are moved alone."""

import json
import shutil
from pathlib import Path

import pytest
from fedsim.attacks import attack
from projects import edit, swept, write_project
from support import assert_identical
from torch import nn

import fedsim

RECORD = {"record.clients": [0]}


def without_relative_paths(folder):
    """As the release of format 1 wrote it."""
    manifest = json.loads((folder / "run.json").read_text())
    del manifest["relative_paths"], manifest["import_checksums"]
    (folder / "run.json").write_text(json.dumps(manifest))


@pytest.fixture
def stopped(run):
    project = write_project()
    run(RECORD, project / "study.toml", out="unbroken")
    return run(RECORD, project / "study.toml", out=project / "runs/a", stop_after=1).folder


@pytest.mark.parametrize("is_old", [False, True])
def test_a_renamed_project_works_as_before(is_old, stopped, run):
    if is_old:
        without_relative_paths(stopped)
    Path("far").mkdir()
    folder = Path("project").rename("far/renamed") / "runs/a"
    assert fedsim.load_model(folder)[0].out_features == 4
    assert attack(folder, method="dlg", options={"iterations": 1}, quiet=True)["round"] == 1
    assert_identical(run(scenario=folder / "scenario.toml").folder, "unbroken")
    assert_identical(fedsim.resume(folder, quiet=True).folder, "unbroken")
    assert "changes" not in json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize("is_old", [False, True])
def test_a_copy_uses_its_own_files(is_old, stopped, monkeypatch):
    if is_old:
        without_relative_paths(stopped)
    shutil.copytree("project", "copy")
    edit(Path("project/lazy_parts.py"), "Tanh", "ReLU")
    edit(Path("project/t.csv"), "3.5", "4.5")
    monkeypatch.syspath_prepend("project")  # as for a notebook that was started there
    with pytest.raises(fedsim.InputError, match="may not be the one that was trained"):
        fedsim.load_model(stopped)
    assert isinstance(fedsim.load_model(stopped, accept_changes=True)[1], nn.ReLU)
    assert_identical(fedsim.resume("copy/runs/a", quiet=True).folder, "unbroken")


def test_a_run_folder_that_is_moved_alone_keeps_its_files(stopped):
    assert_identical(fedsim.resume(stopped.rename("alone"), quiet=True).folder, "unbroken")


def test_a_file_that_cannot_be_found_can_be_named(stopped):
    Path("project/net.py").rename("project/other.py")
    with pytest.raises(fedsim.InputError, match=r"--set model\.name=FILE\.py:network"):
        fedsim.resume(stopped)
    with pytest.raises(fedsim.InputError, match="a run that has begun"):
        fedsim.resume(stopped, overrides={"model.name": "mlp"})
    fedsim.resume(stopped, overrides={"model.name": "project/other.py:network"}, quiet=True)
    assert_identical(stopped, "unbroken")


def test_a_renamed_sweep_goes_on(run):
    project = write_project()
    swept(project, {"sweep.seeds": 1})
    run({"seed": 1}, project / "study.toml", out=project / "grid/seed=1", stop_after=1)
    project = project.rename("renamed")
    assert swept(project)[0] == [None, None]
    assert_identical(project / "grid/seed=1", run({"seed": 1}, project / "study.toml").folder)
