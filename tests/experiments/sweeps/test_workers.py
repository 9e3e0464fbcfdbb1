"""What passes from one cell to the next in a worker process, and what must not."""

from importlib.metadata import EntryPoint
from pathlib import Path

from support import assert_identical, invoke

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
