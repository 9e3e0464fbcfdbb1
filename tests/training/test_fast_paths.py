import threading

import pytest
import torch
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.scaffold import Scaffold
from support import assert_agree, blobs
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.training import trainer
from fedsim.training.backends import choice
from fedsim.training.factored import Factored


class Tutorial(nn.Module):
    """As PyTorch's tutorials write a network."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 3, 3), nn.Linear(27, 10)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.conv(x)), 2)
        return self.head(x.view(x.size(0), -1))


class Residual(Tutorial):
    def forward(self, x):
        return super().forward(x + x.relu())


SMALL = {"rounds": 2, "data.train_size": 90, "partition.kind": "quantity", "partition.clients": 5}


@pytest.mark.parametrize(("build", "backend"), [(Tutorial, "fused"), (Residual, "vmap")])
def test_a_users_class_is_fused_if_it_is_a_chain(build, backend, run, capsys):
    model = build().double()
    chosen = fedsim.run({}, overrides=SMALL, model=model, out="chosen")
    assert f"training    {backend} on " in capsys.readouterr().err
    assert_agree(chosen.folder, run(SMALL | {"runtime.backend": "loop"}, model=model).folder, 1e-12)


@pytest.mark.parametrize(
    "build",
    [Tutorial, lambda: nn.Sequential(nn.Conv2d(1, 3, 3), nn.Conv2d(3, 10, 6), nn.Flatten())],
)
def test_channels_last_changes_nothing_and_is_left_out_where_it_fails(build, run, monkeypatch):
    model = build().double()
    plain = run(SMALL | {"runtime.backend": "loop"}, model=model)
    monkeypatch.setattr(choice, "_HEAVY_CONVOLUTIONS", 0)
    assert_agree(run(SMALL, model=model).folder, plain.folder, 1e-12)


USES = {
    "in place": lambda u, z: u.sub_(z),
    "anew": lambda u, z: u - z,
    "twice": lambda u, z: (u - z) - z + z,
    "both": lambda u, z: 0.5 * (u - z) + 0.5 * u - 0.5 * z,
    "another start": lambda u, z: (u - 2 * z) + z,
    "changed first": lambda u, z: u.mul_(2).sub_(z).sub_(z) / 2,
    "through numpy": lambda u, z: torch.as_tensor(u.numpy()) - z,
    "as a tensor": lambda u, z: torch.as_tensor(u).clone() - z,
}


@pytest.mark.parametrize("use", USES)
def test_parameters_that_are_not_worked_out_behave_as_any_tensor(use, run):
    kinds = set()

    class Using(FedAvg):
        def train(self, cohort, z):
            kinds.add(type(u := cohort.descend(z)))
            return fedsim.Update({"delta": USES[use](u, z)})

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).double()
    fast = run(SMALL, model=model, strategy=Using())
    assert kinds == {Factored}
    assert_agree(fast.folder, run(SMALL | {"runtime.backend": "loop"}, model=model).folder, 1e-12)


def test_a_client_that_overflows_is_left_out_of_a_factored_sum(run):
    inputs, labels = blobs(20, 70)
    inputs[:5] *= 1e30
    data = {"train": (inputs, labels), "client": [0] * 10 + [1] * 10}
    keys = {
        "partition.kind": "column",
        "data.test_fraction": 0,
        "rounds": 1,
        "client.batch_size": 5,
    }
    data["test"] = inputs[10:], labels[10:]
    both, alone = run(keys, data=data), run(keys | {"server.cohorts": [[1]]}, data=data)
    assert both.metrics[0]["rejected"] == [0]
    assert_agree(both.folder, alone.folder, 1e-6)


@pytest.mark.parametrize("backend", ["fused", "vmap", "loop"])
def test_chunks_on_several_threads_give_the_bits_of_one(backend, run, monkeypatch):
    monkeypatch.setitem(trainer._CHUNK_BYTES, "cpu", 80_000)
    monkeypatch.setattr("fedsim.runtimes.process.allocated_cpus", lambda: 2)
    threads = set()

    class Watched(Scaffold):
        def train(self, cohort, z):
            threads.add(threading.current_thread().name)
            return super().train(cohort, z)

    keys = SMALL | {"partition.clients": 9, "runtime.backend": backend}
    one = run(keys, strategy=Watched())
    torch.set_num_threads(2)
    try:
        two = run(keys, strategy=Watched())
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert len(threads) > 1
    assert_agree(one.folder, two.folder, 0)
