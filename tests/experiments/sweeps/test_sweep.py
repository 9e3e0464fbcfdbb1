import csv
import json
import re
import signal
import statistics
import subprocess
import tomllib
from pathlib import Path

import pytest
from filelock import FileLock
from support import COMMAND, assert_identical, invoke, untimed_metrics, wait_for_rounds, write_mnist

from fedsim.core.options import dotted
from fedsim.experiments.reports import charts, summary
from fedsim.experiments.reports.study import Study
from fedsim.experiments.scenario.bundled import bundled_scenarios
from fedsim.experiments.scenario.draft import parse_grid

GRID = ["demo", "--set=rounds=2", "--over=strategy.name=fedavg,scaffold", "--out=out"]


def sweep(*arguments):
    return invoke("sweep", *arguments)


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


@pytest.mark.slow
def test_run_again_it_does_only_what_is_missing():
    sweep(*GRID)
    before = stamps()
    assert sweep(*GRID, "--seeds=2").exit_code == 0
    assert (len(stamps()), before.items() <= stamps().items()) == (4, True)
    changed = sweep(*GRID, "--set=client.lr=0.2")
    assert (changed.exit_code, "other settings (client.lr)" in changed.stderr) == (2, True)


@pytest.mark.slow
def test_a_diverged_cell_is_recorded_and_does_not_stop_the_rest():
    result = sweep("robust", "--set=rounds=2", "--over=client.lr=1e30,0.1", "--out=out")
    assert result.exit_code == 0
    statuses = [json.loads(p.read_text())["status"] for p in sorted(Path("out").glob("Krum*/sum*"))]
    assert statuses == ["completed", "diverged"]
    assert "0 of 1" in result.stdout


@pytest.mark.slow
def test_every_method_meets_the_same_split_start_and_cohorts():
    sweep(*GRID, "--set=server.clients_per_round=4", "--set=server.log_clients=true")

    def setting(name):
        folder = Path(f"out/strategy.name={name},seed=0")
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        labels = json.loads((folder / "population.json").read_text())["labels"]
        return (
            labels,
            (folder / "start.safetensors").read_bytes(),
            [r["clients"]["id"] for r in rows],
        )

    assert setting("fedavg") == setting("scaffold")


FAULTY = """
import os
from fedsim.strategies.fedavg import FedAvg

class Faulty(FedAvg):
    fault: str = "none"

    def aggregate(self, server, replies):
        if os.path.exists("broken") and self.fault != "none":
            1 / 0 if self.fault == "error" else os._exit(9)
        return super().aggregate(server, replies)
"""


@pytest.mark.slow
def test_cells_that_fail_crash_or_are_refused_are_recorded_and_tried_again():
    Path("faulty.py").write_text(FAULTY)
    Path("broken").touch()
    arguments = ["demo", "--set=rounds=1", "--set=strategy.name=faulty.py:Faulty", "--out=out"]
    arguments += ["--over=strategy.fault=crash,error,none", "--set=runtime.workers=2"]
    result = sweep(*arguments, "--over=partition.clients=3,9999")
    errors = [cell.get("error") for cell in json.loads(Path("out/sweep.json").read_text())["cells"]]
    assert (result.exit_code, "5 of the 6 runs failed" in result.stderr) == (1, True)
    assert ("code 9" in errors[0], "ZeroDivision" in errors[2], errors[4]) == (True, True, None)
    assert "Lower partition.clients" in errors[1]
    Path("broken").unlink()
    assert sweep(*arguments, "--over=partition.clients=3").exit_code == 0


def test_a_mistake_that_every_cell_shares_is_one_error_and_leaves_nothing():
    result = sweep(*GRID, "--set=partition.clients=9999")
    assert (result.exit_code, result.stderr.count("Lower partition.clients")) == (2, 1)
    assert not list(Path("out").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_killed_halfway_and_run_again_it_ends_with_the_same_table(ending):
    grid = ["demo", "--set=rounds=25", "--over=strategy.name=fedavg,scaffold", "--seeds=2"]
    grid += ["--set=client.epochs=1", "--set=runtime.workers=2"]
    unbroken = sweep(*grid, "--out=unbroken").stdout.partition("\n\n")[0]
    with subprocess.Popen([*COMMAND, "sweep", *grid, "--out=out"]) as process:
        wait_for_rounds(process, "out/strategy.name=fedavg,seed=1", 3)
        process.send_signal(ending)
    for lock in Path("out").glob("*/.lock"):
        FileLock(lock, timeout=30).acquire().lock.release()
    assert len(stamps()) < 4 or ending == signal.SIGTERM
    assert sweep(*grid, "--out=out").stdout.partition("\n\n")[0] == unbroken


def test_tuning_reports_the_value_that_is_best_on_the_validation_samples():
    Path("s.toml").write_text(
        "rounds = 2\n[sweep.variants]\nplain = {}\n"
        'pulled = {strategy.name = "fedprox", client.lr = 0.1, tune.strategy.mu = [15, 0.01]}'
    )
    tuning = ["s.toml", "--tune=client.lr=0.0001,0.2"]
    assert "Set data.validation_fraction" in sweep(*tuning).stderr
    lines = sweep(*tuning, "--set=data.validation_fraction=0.2").stdout.splitlines()
    assert [line.split()[:4] for line in lines[1:3]] == [
        ["plain", "lr", "=", "0.2"],
        ["pulled", "mu", "=", "0.01"],
    ]


def test_names_that_differ_only_in_odd_characters_get_a_folder_each():
    Path("s.toml").write_text('rounds = 1\n[sweep.variants]\n"a<b" = {}\n"a&b" = {}\n"../a" = {}')
    assert sweep("s.toml", "--out=out").exit_code == 0
    assert len(stamps()) == 3


@pytest.mark.slow
def test_five_methods_learn_fashion_mnist_at_two_skews(fashion_mnist):
    assert sweep("fashion-methods", f"--set=data.path={fashion_mnist}", "--out=out").exit_code == 0
    assert invoke("report", "out").exit_code == 0
    rows = list(csv.DictReader(Path("out/summary.csv").read_text().splitlines()))
    assert [row["n"] for row in rows] == ["3"] * 10
    assert all(float(r["test_accuracy_mean"]) > 0.75 for r in rows if r["partition.alpha"] == "1.0")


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, path in bundled_scenarios().items() if "[sweep" in path.read_text()]
)
def test_every_bundled_sweep_runs_shortened(name):
    if name.startswith("flamby"):
        pytest.skip("test_named_benchmarks.py runs it in full")
    scenario = tomllib.loads(bundled_scenarios()[name].read_text())
    shorter = [f"--set=rounds={min(2, scenario.get('rounds', 2))}", "--seeds=1"]
    if "selection" in scenario:
        shorter += ["--set=client.epochs=2", "--over=selection.points=12"]
    if (against := scenario["sweep"].get("against")) and "selection" not in scenario:
        shorter += [f"--over={against}={dotted(scenario['sweep']['over'])[against][-1]}"]
    if (data := scenario.get("data", {})).get("name") in ("mnist", "fashion-mnist"):
        write_mnist(Path("images"), train=200 if name == "fashion-methods" else 1200)
        shorter += [
            "--set=data.path=images",
            *["--set=data.train_size=1000"] * ("train_size" in data),
        ]
    if name == "incentive-3000":
        shorter += ["--set=partition.clients=30", "--set=server.clients_per_round=3"]
    if name == "pfllib":
        shorter += ["--set=partition.kind=iid"]
    common, heading, variants = bundled_scenarios()[name].read_text().partition("[sweep.variants]")
    short = Path(f"{name}.toml")
    short.write_text(common + heading + re.sub(r"rounds = \d+", "rounds = 2", variants))
    result = sweep(short if "rounds" in variants else name, *shorter)
    assert result.exit_code == 0, result.stderr
    assert "0 of 1" not in result.stdout
    assert "No run logged" not in result.stderr
    assert Path("runs", name, "comparison.png").exists()


@pytest.mark.parametrize(("file", "change"), [("t.csv", "9,b\n"), ("faulty.py", "# edited")])
def test_runs_from_before_the_data_or_the_code_changed_are_not_mixed_in(file, change):
    Path("study").mkdir()
    Path("study/t.csv").write_text("x,y\n" + "1,a\n2,b\n" * 10)
    Path("study/faulty.py").write_text(FAULTY)
    Path("study/s.toml").write_text(
        'rounds = 1\ndata = {name = "table", path = "t.csv"}\ndevices.speed = 5\n'
        '[sweep.variants.mine]\nstrategy.name = "faulty.py:Faulty"\ndevices.speed = {median = 9}'
    )
    assert sweep("study/s.toml").exit_code == 0
    Path("study", file).write_text(Path("study", file).read_text() + change)
    result = sweep("study/s.toml", "--seeds=2")
    assert (result.exit_code, "was made before" in result.stderr) == (2, True)


def test_what_a_kill_leaves_before_a_run_has_begun_is_cleared():
    sweep("demo", "--set=rounds=1", "--out=out")
    for name in (".lock", "scenario.toml", ".start.safetensors.7.partial"):
        Path("out/seed=1").mkdir(exist_ok=True)
        Path("out/seed=1", name).touch()
    Path("out/.seed=1.7.partial/states").mkdir(parents=True)
    assert sweep("demo", "--set=rounds=1", "--out=out", "--seeds=2").exit_code == 0


def test_a_key_that_both_a_variant_and_the_grid_set_is_refused():
    assert "sets strategy.name too" in sweep("stragglers", "--over=strategy.name=isgd").stderr


def test_a_budget_compares_runs_at_equal_gradient_evaluations():
    Path("budget.toml").write_text(
        "rounds = 5\ndata.train_size = 100\nruntime.workers = 1\n[sweep]\nbudget = 450\n"
        'over.strategy.name = ["fedavg", "fedsam"]'
    )
    assert invoke("sweep", "budget.toml", "--out=out").exit_code == 0
    study = Study.read(Path("out"))
    for setting, rounds in zip(study.compared, (4, 2), strict=True):
        rows = untimed_metrics(setting.runs[0].folder)
        assert setting.values("test_loss") == [rows[rounds - 1]["test_loss"]]
    assert "within 450 gradient evaluations" in summary.when_scored(study)
    assert charts.fair_cost(study).name == "work"
