"""A small uneven federation, and its clients in plain PyTorch."""

import copy

import torch
from support import OWN_CLIENTS, blobs, by_client
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

SIZES, LR = [4, 9, 6, 9], 0.2
_inputs, _labels = blobs(sum(SIZES))
CLIENTS = list(zip(_inputs.double().split(SIZES), _labels.split(SIZES), strict=True))
DATA = by_client(*map(list, zip(*CLIENTS, strict=True)))
FULL = OWN_CLIENTS | {"client.batch_size": "full", "client.lr": LR, "data.standardize": False}
FULL |= {"rounds": 2, "client.epochs": 2}
BACKENDS = ["loop", "vmap", "fused", "compiled"]


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), *middle, nn.Tanh(), nn.Linear(4, 3)).double()


def vector(module):
    return parameters_to_vector(module.parameters()).detach().clone()


def at(module, parameters):
    module = copy.deepcopy(module)
    vector_to_parameters(parameters.clone(), module.parameters())
    return module


def trained(module, client, steps=2, parameters=None, extra=None, **options):
    """In place, on full batches. `parameters` are those to train."""
    optimizer = torch.optim.SGD(parameters or module.parameters(), LR, **options)
    for _ in range(steps):
        module.train().zero_grad()
        loss = cross_entropy(module(CLIENTS[client][0]), CLIENTS[client][1])
        (loss + (extra(module) if extra else 0)).backward()
        optimizer.step()
    return module


def averaged(modules, names=None):
    """The state, weighted by samples. Counters take the largest."""
    states = [module.state_dict() for module in modules]
    return {
        name: sum(n * state[name] for n, state in zip(SIZES, states, strict=True)) / sum(SIZES)
        if value.is_floating_point()
        else max(state[name] for state in states)
        for name, value in states[0].items()
        if names is None or name in names
    }


@torch.no_grad()
def pooled_loss(modules):
    """Of each client's module on that client's samples."""
    losses = (
        cross_entropy(module.eval()(inputs), labels, reduction="sum")
        for module, (inputs, labels) in zip(modules, CLIENTS, strict=True)
    )
    return float(sum(losses)) / sum(SIZES)


def assert_close(found, wanted, tolerance=1e-10):
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)
