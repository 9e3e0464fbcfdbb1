"""A large cohort's parameters are only added up, unless someone reads them."""

from functools import partial

import pytest
import torch
from fedsim.strategies.fedavg import FedAvg
from support import assert_agree, blobs
from torch import nn

import fedsim
from fedsim.training.backends.compiled.summed import Summed

MANY = {"rounds": 2, "data.train_size": 400, "partition.clients": 50, "client.batch_size": 3}
MANY |= {"partition.kind": "quantity", "runtime.backend": "compiled", "runtime.device": "cpu"}
LOOP = {"runtime.backend": "loop"}


@pytest.fixture
def linear(run):
    return partial(run, model=nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).double())


def after_changing_the_start(u, z):
    start = z.clone()
    z.zero_()
    return (u - z) - start


USES = {
    "in place": lambda u, z: u.sub_(z),
    "anew": lambda u, z: u - z,
    "twice": lambda u, z: (u - z) - z + z,
    "both": lambda u, z: 0.5 * (u - z) + 0.5 * u - 0.5 * z,
    "another start": lambda u, z: (u - 2 * z) + z,
    "changed first": lambda u, z: u.mul_(2).sub_(z).sub_(z) / 2,
    "changed afterwards": lambda u, z: (u - z, u.zero_())[0],
    "the start changed": after_changing_the_start,
    "through numpy": lambda u, z: torch.as_tensor(u.numpy()) - z,
    "as a tensor": lambda u, z: torch.as_tensor(u).clone() - z,
}


@pytest.mark.parametrize("use", USES)
def test_they_behave_as_any_tensor(use, linear):
    kinds = set()

    class Using(FedAvg):
        def train(self, cohort, z):
            kinds.add(type(u := cohort.descend(z)))
            return fedsim.Update({"delta": USES[use](u, z)})

    fast = linear(MANY, strategy=Using())
    assert kinds == {Summed}
    assert_agree(fast.folder, linear(MANY | LOOP).folder, 1e-12)


def test_a_late_client_is_left_out_of_the_sum(linear):
    keys = MANY | {"devices.speed": [1, 10], "server.deadline": 5}
    fast = linear(keys)
    assert 0 < len(fast.metrics[0]["dropped"]["late"]) < 50
    assert_agree(fast.folder, linear(keys | LOOP).folder, 1e-12)


def test_a_client_that_overflows_is_left_out_of_the_sum(run):
    inputs, labels = blobs(500, 7)
    inputs[:10] *= 1e30
    data = {"train": (inputs, labels), "client": torch.arange(500) // 10}
    data["test"] = inputs[10:], labels[10:]
    keys = {"partition.kind": "column", "rounds": 1, "client.batch_size": 3}
    keys |= {"data.standardize": False, "runtime.backend": "compiled"}
    both = run(keys, data=data)
    assert both.metrics[0]["rejected"] == [0]
    others = run(keys | {"server.cohorts": [list(range(1, 50))]}, data=data)
    assert_agree(both.folder, others.folder, 1e-6)
