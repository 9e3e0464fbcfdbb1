import json
import signal
import subprocess
from pathlib import Path

import pytest
from support import (
    COMMAND,
    assert_identical,
    blobs,
    cli,
    invoke,
    sets,
    untimed_metrics,
    wait_for_rounds,
)

import fedsim
from fedsim.experiments.run_folder import RunFolder

KEYS = {"rounds": 6, "strategy.name": "fedadmm-insa", "server.clients_per_round": 6}

# A model with buffers and randomness, whose file can also kill its process at a chosen write.
MODEL = """
import os, pathlib, signal
from torch import nn

def net():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 10)
    )

if os.environ.get("DIE_AT"):
    name, count = os.environ["DIE_AT"].split(":")
    replace, seen = pathlib.Path.replace, []

    def dying(self, target):
        seen.append(target.name)
        if seen.count(name) == int(count):
            os.truncate(self, self.stat().st_size // 2)
            with open(target.parent / "metrics.jsonl", "a") as file:
                file.write('{"round": 4, "sec')
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(self, target)

    pathlib.Path.replace = dying
"""


@pytest.fixture
def keys():
    Path("model.py").write_text(MODEL)
    return KEYS | {"model.name": "model.py:net"}


@pytest.mark.parametrize(
    "moment",
    ["checkpoint.safetensors:3", pytest.param("model.safetensors:1", marks=pytest.mark.slow)],
)
def test_a_run_killed_in_the_middle_of_a_write_resumes_to_the_same_bits(
    moment, keys, run, monkeypatch
):
    unbroken = run(keys, "demo")
    with monkeypatch.context() as patch:
        patch.setenv("DIE_AT", moment)
        killed = cli("run", "--out", "killed", *sets(keys | {"runtime.checkpoint_seconds": 0}))
    assert killed.returncode == -signal.SIGKILL
    assert invoke("resume", "killed").exit_code == 0
    assert_identical("killed", unbroken.folder)
    assert not list(Path("killed").glob("*.partial"))


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_loses_nothing(number, run):
    keys = KEYS | {"rounds": 10_000}
    command = [*COMMAND, "run", "--out", "my run", *sets(keys)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for_rounds(process, "my run", 3)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    finished = Path("my run/metrics.jsonl").read_text().count("\n")
    summary = json.loads(Path("my run/summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("stopped", finished)
    assert process.returncode == 128 + number
    assert "fedsim resume 'my run'" in errors
    assert "Traceback" not in errors
    fedsim.resume("my run", stop_after=finished + 2, quiet=True)
    assert_identical("my run", run(keys, "demo", stop_after=finished + 2).folder)


def test_stopping_repeating_and_extending_give_the_same_bits(keys, run):
    unbroken = run(keys)
    stopped = run(keys | {"rounds": 4}, stop_after=2)
    assert (stopped.summary["status"], stopped.summary["rounds"]) == ("stopped", 2)
    assert fedsim.resume(stopped.folder, quiet=True).summary["status"] == "completed"
    extended = fedsim.resume(stopped.folder, overrides={"rounds": 6}, quiet=True)
    assert_identical(extended.folder, unbroken.folder)
    assert extended.summary["local_epochs"] == unbroken.summary["local_epochs"]
    assert_identical(run(scenario=unbroken.folder / "scenario.toml").folder, unbroken.folder)


def test_resuming_a_finished_run_changes_nothing(run):
    folder = run({"rounds": 2}).folder
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    fedsim.resume(folder, quiet=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_resume_refuses_what_would_make_another_run(run):
    folder = run({"rounds": 3}, data=blobs(), stop_after=2).folder
    with pytest.raises(fedsim.InputError, match=r"Pass it again.*data=\.\.\."):
        fedsim.resume(folder)
    with pytest.raises(fedsim.InputError, match="not what the run"):
        fedsim.resume(folder, data=blobs(seed=1))
    with pytest.raises(fedsim.InputError, match=r"client\.lr: a run that has begun"):
        fedsim.resume(folder, overrides={"client.lr": 1})
    with pytest.raises(fedsim.InputError, match="already had 2"):
        fedsim.resume(folder, data=blobs(), overrides={"rounds": 1})
    with RunFolder(folder).locked(), pytest.raises(fedsim.InputError, match="Another fedsim"):
        fedsim.resume(folder, data=blobs())
    assert len(untimed_metrics(folder)) == 2


def test_truncated_metrics_are_named_nothing_is_changed_and_the_remedy_works(run):
    folder = run(KEYS | {"runtime.checkpoint_seconds": 0}, stop_after=3).folder
    metrics = folder / "metrics.jsonl"
    metrics.write_text(metrics.read_text().partition("\n")[0])
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    with pytest.raises(fedsim.InputError, match=r"metrics.jsonl lacks .* delete checkpoint"):
        fedsim.resume(folder)
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before
    (folder / "checkpoint.safetensors").unlink()
    assert_identical(fedsim.resume(folder, quiet=True).folder, run(KEYS).folder)


def test_a_changed_model_is_refused(keys, run):
    folder = run(keys, stop_after=1).folder
    Path("model.py").write_text(MODEL.replace("16", "17"))
    with pytest.raises(fedsim.InputError, match="not the one that this run began with"):
        fedsim.resume(folder, accept_changes=True)
