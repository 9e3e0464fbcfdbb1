import json
import statistics
import tomllib
from pathlib import Path

import pytest
from support import assert_identical
from typer.testing import CliRunner

from fedsim.cli.app import app
from fedsim.scenario.bundled import bundled_scenarios
from fedsim.scenario.draft import parse_grid

GRID = ["demo", "--set=rounds=2", "--over=strategy.name=fedavg,scaffold", "--out=out"]


def sweep(*arguments):
    return CliRunner().invoke(app, ["sweep", *arguments])


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("out").glob("*/model.safetensors")}


def test_each_cell_is_the_run_that_its_settings_give_and_the_table_their_mean(run):
    result = sweep(*GRID, "--seeds=2")
    keys = {"rounds": 2, "strategy.name": "scaffold"}
    alone = [run(keys | {"seed": seed}, "demo") for seed in (0, 1)]
    assert_identical("out/strategy.name=scaffold,seed=1", alone[1].folder)
    mean = statistics.fmean(one.summary["test_accuracy"] for one in alone)
    assert f"{mean:.4f} ± " in result.stdout.splitlines()[2]
    assert Path("out/comparison.png").stat().st_size > 5000


def test_run_again_it_does_only_what_is_missing():
    sweep(*GRID)
    before = stamps()
    assert sweep(*GRID, "--seeds=2").exit_code == 0
    assert (len(stamps()), before.items() <= stamps().items()) == (4, True)
    changed = sweep(*GRID, "--set=client.lr=0.2")
    assert (changed.exit_code, "other settings" in changed.stderr) == (2, True)


def test_a_diverged_cell_is_recorded_and_does_not_stop_the_rest():
    result = sweep("robust", "--set=rounds=2", "--over=client.lr=1e30,0.1", "--out=out")
    assert result.exit_code == 0
    statuses = [json.loads(p.read_text())["status"] for p in sorted(Path("out").glob("Krum*/sum*"))]
    assert statuses == ["completed", "diverged"]
    assert "0/1" in result.stdout


def test_a_bad_cell_is_refused_before_any_other_runs():
    result = sweep("demo", "--over=strategy.name=fedavg,fedavq", "--out=out")
    assert (result.exit_code, "Did you mean" in result.stderr) == (2, True)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("k=1,2.5", [1, 2.5]),
        ("k=a,b", ["a", "b"]),
        ("k=[1,2],[3]", [[1, 2], [3]]),
        ("k=full,4", ["full", 4]),
    ],
)
def test_grids_are_split_at_their_own_commas(text, values):
    assert parse_grid(text) == ("k", values)


@pytest.mark.parametrize(
    "name", [n for n, p in bundled_scenarios().items() if "[sweep" in p.read_text()]
)
def test_every_bundled_sweep_runs_shortened(name):
    scenario = tomllib.loads(bundled_scenarios()[name].read_text())
    shorter = [f"--set=rounds={min(2, scenario['rounds'])}", "--seeds=1"]
    if "selection" in scenario:
        shorter += ["--set=client.epochs=2", "--over=selection.points=12"]
    result = sweep(name, *shorter)
    assert result.exit_code == 0, result.stderr
    assert "0/1" not in result.stdout
    assert "No run logged" not in result.stderr
    assert Path("runs", name, "comparison.png").exists()
