"""AdamW, a number of steps, and autocast."""

import pytest
import torch
from plain_loops import LR, TWINS, assert_same_weights, descended, twice
from support import blobs
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

INPUTS, LABELS = blobs(12)
DATA = twice(TensorDataset(INPUTS, LABELS))


def network():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))


@pytest.mark.parametrize("backend", ["compiled", "fused", "vmap", "loop"])
@pytest.mark.parametrize("decay", [{}, {"weight_decay": 0.3}])
def test_adamw_is_pytorchs(backend, decay, run):
    keys = {"client.optimizer": "adamw", "client.steps": 4, "runtime.backend": backend}
    model, inputs = network().double(), INPUTS.double()
    result = run(
        TWINS | keys | {f"client.{k}": v for k, v in decay.items()}, model=model, data=DATA
    )
    wanted = descended(
        model,
        lambda m: functional.cross_entropy(m(inputs), LABELS),
        steps=4,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, LR, **decay),
    )
    assert_same_weights(result.model, wanted, 1e-8)


@pytest.mark.parametrize("steps", [1, 7, 50])
def test_clients_of_any_size_take_the_steps_that_are_asked(steps, run):
    keys = {"rounds": 1, "partition.kind": "quantity", "server.log_clients": True}
    assert run(keys | {"client.steps": steps}).metrics[0]["clients"]["local_steps"] == [steps] * 10


def test_autocast_is_pytorchs_and_leaves_the_weights_in_float32(run):
    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.cross_entropy(model(INPUTS).float(), LABELS)

    model, keys = network(), TWINS | {"runtime.device": "cpu"}
    result = run(keys | {"client.autocast": "bfloat16"}, model=model, data=DATA)
    assert_same_weights(result.model, descended(model, loss_of), 1e-6)
    with pytest.raises(AssertionError):
        assert_same_weights(result.model, run(keys, model=model, data=DATA).model, 1e-5)
