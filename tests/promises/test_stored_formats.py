"""What a release stored must open in every later one. Never rewrite the files under `formats/`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fedsim.attacks import attack
from safetensors.torch import load_file
from support import assert_agree, invoke, untimed_metrics

import fedsim
from fedsim.core.storage.formats import FORMAT
from fedsim.deploy.stored_states import StoredStates

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(params=range(1, FORMAT + 1), autouse=True)
def stored(request, scratch_folder):
    shutil.copytree(FORMATS / str(request.param), ".", dirs_exist_ok=True)
    return request.param


def test_the_model_loads():
    torch.testing.assert_close(
        fedsim.load_model("run").state_dict(), load_file("run/model.safetensors"), rtol=0, atol=0
    )


def assert_ends_as_in_its_release(folder, stored):
    """Format 1 drew other noise and dropout masks, so there only the stored rounds are the same."""
    finished = Path("finished", folder)
    if stored > 1 or folder == "run":
        assert_agree(folder, finished)
    before = untimed_metrics(FORMATS / str(stored) / folder)
    after = untimed_metrics(folder)
    assert after[: len(before)] == before
    assert [row["round"] for row in after] == [*range(1, len(after) + 1)]
    assert len(after) > len(before)


@pytest.mark.parametrize("folder", ["run", "sweep/seed=1", "dropout"])
def test_a_stopped_run_resumes_to_the_model_that_its_release_reached(folder, stored):
    named = {"model.name": "dropping.py:network"} if folder == "dropout" else {}
    assert fedsim.resume(folder, overrides=named, quiet=True).summary["status"] == "completed"
    assert_ends_as_in_its_release(folder, stored)


def test_a_stored_run_that_names_code_needs_trust_once(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").resolve()))
    with pytest.raises(fedsim.InputError, match="--trust-code"):
        fedsim.load_model("dropout")
    fedsim.load_model("dropout", trust_code=True)
    fedsim.load_model("dropout")


def test_a_sweep_goes_on_and_its_runs_are_reported(stored):
    assert invoke("sweep", "sweep.toml", "--out=sweep", "--set=runtime.workers=1").exit_code == 0
    assert_ends_as_in_its_release("sweep/seed=1", stored)
    for folder, shown in (("run", "Mean penalty"), ("sweep", "Epsilon")):
        assert invoke("report", folder).exit_code == 0
        assert shown in Path(folder, "report.html").read_text()


@pytest.mark.slow
def test_a_run_can_be_stopped_again_and_a_sweeps_new_runs_have_todays_format():
    fedsim.resume("run", stop_after=3, quiet=True)
    fedsim.resume("run", quiet=True)
    assert_agree("run", "finished/run")
    shutil.rmtree("sweep/seed=1")
    assert invoke("sweep", "sweep.toml", "--out=sweep", "--set=runtime.workers=1").exit_code == 0
    assert json.loads(Path("sweep/seed=1/run.json").read_text())["format"] == FORMAT
    assert len(fedsim.report("sweep").table) == 1


def test_a_recorded_update_gives_its_sample_away():
    result = attack("run", options={"iterations": 150}, quiet=True)
    assert (result["label_accuracy"], result["psnr"] > 25) == (1, True)
    before = json.loads(next(Path("run/attacks").glob("*-sme/result.json")).read_text())
    assert result["blind_guess"] == pytest.approx(before["blind_guess"])


def test_a_devices_state_opens():
    states = StoredStates({"dual": torch.zeros(3)}, np.array([4]), Path("device"))
    states.settle(7)
    assert states.gather(np.array([4]))["dual"].tolist() == [[1, 2, 3]]
