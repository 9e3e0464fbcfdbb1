"""What passes from one cell to the next in a worker process, and what must not."""

import threading
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from support import assert_identical, invoke, weights

import fedsim
from fedsim.core import user_code

ARGUMENTS = ["demo", "--set=rounds=1", "--set=runtime.workers=2", "--out=out"]
COUNTING = """
from torch import nn

built = []

def network(cell):
    built.append(cell)
    assert set(built) == {cell}
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
"""


@pytest.mark.slow
def test_cells_that_share_data_are_the_runs_that_they_would_be_alone(run):
    """An adversary changes labels, and each seed holds out other samples."""
    keys = {"rounds": 1, "adversary.kind": "label-flip"}
    grid = ["--set=adversary.kind=label-flip", "--over=adversary.clients=9,5,1", "--seeds=2"]
    assert invoke("sweep", *ARGUMENTS, *grid).exit_code == 0
    for seed in (0, 1):
        alone = run(keys | {"adversary.clients": 1, "seed": seed}, "demo")
        assert_identical(f"out/adversary.clients=1,seed={seed}", alone.folder)


def test_a_users_code_begins_afresh_in_each_cell():
    Path("counting.py").write_text(COUNTING)
    grid = ["--set=model.name=counting.py:network", "--over=model.cell=1,2,3"]
    assert invoke("sweep", *ARGUMENTS, *grid).exit_code == 0
    assert len(list(Path("out").glob("*/model.safetensors"))) == 3


def test_an_installed_plugin_counts_as_a_users_code(monkeypatch):
    monkeypatch.setattr(user_code, "_plugins", set())
    monkeypatch.setattr(user_code, "LOADED_PREFIX", "none so far")
    user_code.load_installed(EntryPoint("ours", "fedsim.strategies.fedavg:FedAvg", "any"))
    assert not user_code.has_run()
    user_code.load_installed(EntryPoint("hers", "json:loads", "any"))
    assert user_code.has_run()


IN_TURN = {"rounds": 0, "runtime": {"workers": 1}}
TWO_CELLS = {"over": {"client.lr": [0.1, 0.2]}, "quiet": True}


def first_biases(report):
    return [float(weights(folder)["1.bias"][0]) for folder in report.runs["folder"]]


def counting_from_one(counts):
    def network():
        counts.append(len(counts) + 1)
        layer = torch.nn.Linear(64, 10)
        torch.nn.init.constant_(layer.bias, counts[-1])
        return torch.nn.Sequential(torch.nn.Flatten(), layer)

    return network


def test_cells_in_one_process_import_the_users_modules_anew():
    Path("tally").mkdir()
    Path("tally/numbers.py").write_text("import itertools\nnumbers = itertools.count(1)")
    Path("net.py").write_text(
        "from torch import nn\nfrom tally import numbers\n"
        "def network():\n"
        "    layer = nn.Linear(64, 10)\n"
        "    nn.init.constant_(layer.bias, next(numbers.numbers))\n"
        "    return nn.Sequential(nn.Flatten(), layer)"
    )
    report = fedsim.sweep(IN_TURN, overrides={"model.name": "net.py:network"}, **TWO_CELLS)
    assert first_biases(report) == [1, 1]


def test_a_cell_gets_an_object_as_it_was_before_another_cell_changed_it():
    assert first_biases(fedsim.sweep(IN_TURN, model=counting_from_one([]), **TWO_CELLS)) == [1, 1]


def test_a_changed_object_that_cannot_be_copied_serves_no_second_cell():
    with pytest.raises(fedsim.RunError, match="An earlier run changed the model"):
        fedsim.sweep(IN_TURN, model=counting_from_one([threading.Lock()]), **TWO_CELLS)
