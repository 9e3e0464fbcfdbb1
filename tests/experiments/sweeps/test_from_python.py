import json
import subprocess
import sys
import threading
from pathlib import Path

import nbformat
import pytest
import torch
from fedsim.strategies.fedprox import FedProx
from nbclient import NotebookClient
from support import REPOSITORY, assert_identical, blobs, weights
from torch import nn

import fedsim

SMALL = {"rounds": 2, "partition": {"clients": 3}, "runtime": {"workers": 1}}


def network(width=4):
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3))


def sweep(**arguments):
    return fedsim.sweep(SMALL, **{"data": blobs(), "out": "out", "quiet": True} | arguments)


@pytest.mark.slow
def test_each_run_is_the_one_that_fedsim_run_gives_with_the_same_objects(run):
    live = {"model": network(), "data": blobs(), "loss": nn.CrossEntropyLoss(label_smoothing=0.1)}
    methods = {"python:FedProx": FedProx(mu=1), "python:FedProx-2": FedProx(mu=5), "fedavg": None}
    over = {"strategy.name": [one or name for name, one in methods.items()], "client.lr": (0.1, 1)}
    report = sweep(over=over, seeds=2, **live)
    assert (len(report.table), len(report.runs), len(report.metrics)) == (6, 12, 24)
    for _, row in report.runs.iterrows():
        keys = {"seed": row["seed"], "client.lr": row["client.lr"]}
        alone = run(keys, SMALL, strategy=methods[row["strategy.name"]], **live)
        assert_identical(row["folder"], alone.folder)
        assert row["test_loss"] == alone.summary["test_loss"]
    means = report.runs.groupby(["strategy.name", "client.lr"], sort=False)["test_loss"].mean()
    assert report.table["test_loss_mean"].tolist() == pytest.approx(means.tolist())


def test_a_function_builds_a_model_for_each_seed_and_takes_the_sections_keys():
    report = sweep(model=network, over={"model.width": [2, 7]}, seeds=2, overrides={"rounds": 0})
    starts = [weights(folder)["0.weight"] for folder in report.runs["folder"]]
    assert [len(start) for start in starts] == [2, 2, 7, 7]
    assert not torch.equal(starts[0], starts[1])


def test_variants_may_hold_objects_and_be_tuned():
    variants = {"Mine": {"tune.strategy.mu": [0.1, 1]}, "Plain": {"strategy.name": "fedavg"}}
    variants["Other data"] = {"data.name": blobs(seed=1)}
    keys = {"data.validation_fraction": 0.2}
    for _ in range(2):
        table = sweep(strategy=FedProx(), variants=variants, overrides=keys).table
        assert table["method"].tolist() == list(variants)
        assert table["chosen"][0].startswith("mu = ")


def test_finished_runs_are_kept_only_while_the_objects_are_the_same():
    def loss(scale):
        return lambda outputs, targets: scale * nn.functional.cross_entropy(outputs, targets)

    first = sweep(model=network, loss=loss(1)).runs["folder"][0] / "model.safetensors"
    written = first.stat().st_mtime_ns
    assert len(sweep(model=network, loss=loss(1), seeds=2).runs) == 2
    assert first.stat().st_mtime_ns == written
    with pytest.raises(fedsim.InputError, match="before the loss from Python changed"):
        sweep(model=network, loss=loss(2))
    with pytest.raises(fedsim.InputError, match="before the data changed"):
        sweep(model=network, loss=loss(1), data=blobs(seed=1))


CELL = """
import torch, fedsim
SCALE = 2
def helper(x): return torch.tanh(x) * SCALE
class Net(torch.nn.Linear):
    def forward(self, x): return helper(super().forward(x))
class Mine(fedsim.Strategy):
    rate: float = 0.5
    def train(self, cohort, z): return fedsim.Update({"delta": cohort.descend(z) - z})
    def aggregate(self, server, replies): return fedsim.Aggregate(server.model + 1)
torch.manual_seed(0)
objects = Net(2, 2), Mine()
"""


def test_finished_runs_are_not_kept_for_a_module_with_other_initial_weights():
    sweep(model=network())
    with pytest.raises(fedsim.InputError, match="the model weights from Python changed"):
        sweep(model=network())


def test_finished_runs_that_do_not_identify_their_object_are_not_taken_for_its():
    manifest = sweep(model=network).runs["folder"][0] / "run.json"
    manifest.write_text(manifest.read_text().replace('"objects"', '"object_checksums"'))
    with pytest.raises(fedsim.InputError, match="does not record enough"):
        sweep(model=network)


def test_a_budget_is_refused_for_runs_that_count_no_work():
    keys = {"privacy.noise_multiplier": 1, "server.clients_per_round": 1, "sweep.budget": 100}
    with pytest.raises(fedsim.InputError, match="counts no work"):
        sweep(overrides=keys | {"server.sampling": "poisson"})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"strategy": FedProx(), "over": {"strategy.name": ["fedavg"]}}, "no run would use it"),
        ({"over": {"strategy.name": [FedProx]}}, "an instance of Strategy"),
        ({"over": {"client.lr": 0.1}}, "needs a list"),
        ({"overrides": {"sweep.tune_by": "dice"}}, "not known which way 'dice' is better"),
        ({"overrides": {"sweep.tune_by": "auc"}}, "Add it to model.metrics"),
        ({"overrides": {"sweep.metrics": ["test_x"], "sweep.target": 1}}, "sweep.better.x"),
        ({"over": {"client.rate": [0.1]}}, "no such option"),
    ],
)
def test_a_mistake_is_refused_before_any_run(arguments, complaint):
    with pytest.raises(fedsim.InputError, match=complaint):
        sweep(**arguments)
    assert not Path("out").exists()


def test_an_object_that_cannot_reach_other_processes_is_swept_in_this_one():
    class Guarded(torch.utils.data.TensorDataset):
        pass

    data = Guarded(*blobs())
    data.lock = threading.Lock()
    assert sweep(data=data, seeds=2, overrides={"runtime.workers": 2}).table["n"].tolist() == [2]


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_can_be_run_again():
    Path("study.py").write_text(
        f"{CELL}print('once')\nfrom support import blobs\n"
        "fedsim.sweep({'rounds': 1, 'runtime': {'workers': 2}}, model=objects[0], seeds=2,"
        " strategy=objects[1], data=blobs(features=2, classes=2), out='out')".replace(
            "from support import blobs",
            "blobs = lambda **_: (torch.randn(99, 2), torch.arange(99) % 2)",
        )
    )
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "study.py"], text=True) == "once\n"


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_its_progress_tables_and_figure():
    notebook = nbformat.read(REPOSITORY / "examples/notebook.ipynb", 4)
    NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [
        o.text for o in outputs if o.get("name") == "stderr" and "IPKernelApp" not in o.text
    ] == []
    shown = json.dumps([output.get("data", {}).get("text/html") for output in outputs])
    assert all(text in shown for text in ("round 15/15", "run 18/18", "<strong>", "LongStep"))
    assert any("image/png" in output.get("data", {}) for output in outputs)
