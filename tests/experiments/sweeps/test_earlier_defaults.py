"""Runs and sweeps of format 2, whose defaults have changed since."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
from support import REPOSITORY, invoke

import fedsim


@pytest.fixture(autouse=True)
def stored(scratch_folder):
    shutil.copytree(REPOSITORY / "tests/promises/formats/2", ".", dirs_exist_ok=True)


def test_a_further_run_of_a_sweep_gets_secret_noise():
    assert invoke("sweep", "sweep.toml", "--out=sweep", "--seeds=3").exit_code == 0
    privacy = (json.loads(Path(f"sweep/seed={k}/summary.json").read_text()) for k in (1, 2))
    assert [summary["privacy"]["simulated"] for summary in privacy] == [True, False]


def test_a_sweep_still_knows_a_run_that_stored_an_earlier_default():
    scenario = {"rounds": 1, "strategy": {"name": "feddyn"}, "runtime": {"workers": 1}}
    (run,) = fedsim.sweep(scenario, out="feddyn", quiet=True).folder.glob("*/run.json")
    run.write_text(json.dumps(json.loads(run.read_text()) | {"format": 2}))
    written = tomllib.loads(run.with_name("scenario.toml").read_text())
    written["strategy"]["alpha"] = 0.01
    run.with_name("scenario.toml").write_text(tomli_w.dumps(written))
    before = run.with_name("metrics.jsonl").read_text()
    fedsim.sweep(scenario, out="feddyn", quiet=True)
    assert run.with_name("metrics.jsonl").read_text() == before
    with pytest.raises(fedsim.InputError, match=r"another default for strategy\.alpha"):
        fedsim.sweep(scenario, out="feddyn", seeds=2, quiet=True)


def test_an_explosion_that_was_called_completed_is_in_no_mean():
    path = Path("sweep/seed=0/summary.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"test_loss": 1e32}))
    assert "1 of the 2 runs diverged" in invoke("report", "sweep").stderr
