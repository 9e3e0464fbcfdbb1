import math
import threading

import pytest
import torch
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.scaffold import Scaffold
from support import assert_agree
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.training.backends import base, choice


class Tutorial(nn.Module):
    """As PyTorch's tutorials write a network."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 3, 3), nn.Linear(27, 10)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.conv(x)), 2)
        return self.head(x.view(x.size(0), -1))


SMALL = {"rounds": 2, "data.train_size": 90, "partition.kind": "quantity", "partition.clients": 5}


@pytest.mark.parametrize(
    ("build", "channels_last"),
    [
        (Tutorial, False),
        (lambda: nn.Sequential(nn.Conv2d(1, 3, 3), nn.Conv2d(3, 10, 6), nn.Flatten()), True),
    ],
)
@pytest.mark.cpu
def test_channels_last_changes_nothing_and_is_left_out_where_it_fails(
    build, channels_last, run, monkeypatch
):
    chosen, choose = [], choice.Chooser._loop
    monkeypatch.setattr(choice.Chooser, "_loop", lambda *a: chosen.append(choose(*a)) or chosen[-1])
    model = build().double()
    plain = run(SMALL | {"runtime.backend": "loop"}, model=model)
    monkeypatch.setattr(choice, "_HEAVY_CONVOLUTIONS", 0)
    assert_agree(run(SMALL | {"runtime.backend": "loop"}, model=model).folder, plain.folder, 1e-12)
    assert (chosen[-1].build is choice.with_channels_last) == channels_last


@pytest.mark.parametrize(
    ("backend", "split", "side_by_side"),
    [
        ("compiled", "iid", True),
        ("compiled", "quantity", False),  # the first chunk has most samples, so the cores share it
        *((backend, "quantity", True) for backend in ("fused", "vmap", "loop")),
    ],
)
def test_chunks_on_several_threads_give_the_bits_of_one(
    backend, split, side_by_side, run, monkeypatch
):
    monkeypatch.setitem(base.CHUNK_BYTES, "cpu", 80_000)
    monkeypatch.setattr("fedsim.training.process.allocated_cpus", lambda: 2)
    threads = set()

    class Watched(Scaffold):
        def train(self, cohort, z):
            threads.add(threading.current_thread().name)
            return super().train(cohort, z)

    keys = SMALL | {"partition.clients": 9, "runtime.backend": backend, "runtime.device": "cpu"}
    keys["partition.kind"] = split
    one = run(keys, strategy=Watched())
    torch.set_num_threads(2)
    try:
        two = run(keys, strategy=Watched())
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert (len(threads) > 1) == side_by_side
    assert_agree(one.folder, two.folder, 0)


@pytest.mark.parametrize("backend", ["compiled", "fused"])
def test_a_stopping_test_keeps_its_digits_near_a_solution(backend, run):
    class Exact(FedAvg):
        def train(self, cohort, z):
            u = cohort.descend(z, linear=torch.full_like(z, 0.01), tolerance=1e-11)
            return fedsim.Update({"delta": u - z})

    # Inputs of norm 1 along the linear term: the two gradients cancel, by half in each step.
    data = torch.full((8, 4096), 1 / 64), torch.arange(8.0)
    keys = {"rounds": 1, "partition.clients": 2, "client.epochs": 200, "client.batch_size": "full"}
    keys |= {"client.lr": 0.25, "runtime.backend": backend}
    fast = run(keys, model=nn.Linear(4096, 1, bias=False).double(), data=data, strategy=Exact())
    assert fast.summary["local_steps"] == 2 * math.ceil(math.log2(1e11))
