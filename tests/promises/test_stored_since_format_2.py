"""What format 1 did not have. Never rewrite the files under `formats/`."""

import json
import shutil
from pathlib import Path

import pytest
from fedsim.strategies.fedprox import FedProx
from support import assert_agree, invoke

import fedsim


@pytest.fixture(autouse=True)
def stored(scratch_folder):
    shutil.copytree(Path(__file__).parent / "formats/2", ".", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("folder", "figure"),
    [("kept-part", "personal_loss"), ("in-flight", "simulated_seconds"), ("dp-sgd", "epsilon")],
)
def test_a_stopped_run_resumes_to_the_result_of_its_release(folder, figure):
    summary = fedsim.resume(folder, quiet=True).summary
    assert_agree(folder, f"finished/{folder}")
    expected = json.loads(Path("finished", folder, "summary.json").read_text())
    assert summary[figure] == pytest.approx(expected[figure], rel=1e-5)


def test_the_run_of_a_flower_app_is_reported_without_the_app():
    assert fedsim.report("flower-app").table["test_accuracy_mean"][0] == pytest.approx(28 / 297)


def test_a_sweep_over_objects_keeps_its_runs_and_its_tables_keep_their_names():
    small = {"rounds": 4, "data.train_size": 40, "data.test_fraction": 0.02}
    small |= {"partition.clients": 4, "model.hidden": [2], "runtime.workers": 1}
    before = {path: path.read_bytes() for path in Path("objects").glob("*/metrics.jsonl")}
    methods = {"strategy.name": [FedProx(mu=0.5), "fedavg"]}
    swept = fedsim.sweep({}, over=methods, seeds=2, overrides=small, out="objects", quiet=True)
    assert len(swept.runs) == 2 * len(before) == 4
    assert {path: path.read_bytes() for path in before} == before

    assert invoke("report", "objects", "--baseline=fedavg").exit_code == 0
    files = {"table.tex", "details.tex", "differences.tex", "summary.csv", "metrics.csv"}
    assert files <= {path.name for path in Path("objects").iterdir()}
    header = Path("objects/summary.csv").read_text().splitlines()[0].split(",")
    endings = ("mean", "std", "difference", "difference_low", "difference_high")
    assert {f"test_accuracy_{ending}" for ending in endings} <= {*header}
