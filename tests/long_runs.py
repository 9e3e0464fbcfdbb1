"""Small problems of different kinds, and the stages, under which every method is held to FedAvg."""

import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import nn

import fedsim

ROUNDS = 500


def clusters(samples, spread, classes=4, features=8):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(samples) % classes
    centres = spread * torch.randn(classes, features, generator=generator)
    return centres[labels] + torch.randn(samples, features, generator=generator), labels


def classification(samples, spread):
    inputs, labels = clusters(samples + 400, spread)
    return (inputs[:samples], labels[:samples]), (inputs[samples:], labels[samples:])


def regression():
    """The Hessian's condition number is about 200, and each client has inputs of its own."""
    generator = torch.Generator().manual_seed(0)
    owners = torch.arange(160) % 4
    inputs = (
        torch.randn(160, 8, generator=generator) + torch.randn(4, 8, generator=generator)[owners]
    )
    inputs *= torch.logspace(0, -1, 8)
    targets = inputs.sum(dim=1) + 0.3 * torch.randn(160, generator=generator)
    return {"train": (inputs, targets), "test": (inputs, targets), "client": owners}


def normalised():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))


_FEW = {"partition.clients": 4, "model.hidden": [8]}
_UNEVEN = _FEW | {"partition.kind": "dirichlet", "partition.alpha": 0.5}
PROBLEMS = {
    "separable": (_FEW, {"data": classification(80, 2)}),
    "ill-conditioned": (
        {"partition.kind": "column", "model.name": "linear", "data.standardize": False},
        {"data": regression()},
    ),
    "one-step": (_UNEVEN | {"client.batch_size": "full"}, {"data": classification(1200, 0.8)}),
    "skewed-tenth": (
        _UNEVEN | {"partition.clients": 40, "partition.alpha": 0.1, "server.clients_per_round": 4},
        {"data": classification(1200, 0.8)},
    ),
    "momentum": (
        _UNEVEN | {"client.momentum": 0.9, "client.lr": 0.02, "client.epochs": 2},
        {"data": classification(1200, 0.8)},
    ),
    "adam": (_UNEVEN | {"client.optimizer": "adam"}, {"data": classification(1200, 0.8)}),
    "batch-norm": (
        {"partition.clients": 4, "client.batch_size": 150},
        {"data": classification(1200, 0.8), "model": normalised},
    ),
}

_NOISE = {"privacy.noise_seed": 0, "privacy.noise_multiplier": 0.001}
STAGES = {
    "bare": {},
    "quantize": {"compression.kind": "quantize", "compression.bits": 4},
    "top-k": {"compression.kind": "top-k"},
    "server-noise": _NOISE,
    "client-noise": _NOISE | {"privacy.noise_at": "client"},
    "dp-sgd": _NOISE | {"privacy.unit": "sample"},
    "secure": {"server.secure_aggregation": True},
    "dropouts": {"devices.dropout": 0.2},
}


@cache
def summary_of(strategy, problem, stage, **more):
    keys, objects = PROBLEMS[problem]
    keys = keys | STAGES[stage] | {"rounds": ROUNDS, "server.evaluate_every": 0} | more
    with tempfile.TemporaryDirectory() as folder:
        overrides = keys | {"strategy.name": strategy}
        return fedsim.run({}, overrides=overrides, out=Path(folder), quiet=True, **objects).summary
