"""What the rivals share: the workloads, models and data. It needs only PyTorch."""

import functools
import os
import sys
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

LEARNING_RATE = 0.05
DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")


class Workload(NamedTuple):
    model: str
    clients: int
    cohort: int
    batch_size: int
    rounds: int


WORKLOADS = {
    "logreg": Workload("linear", 10_000, 1000, 6, 3),
    "mlp": Workload("mlp", 1000, 100, 10, 8),
    "lenet": Workload("lenet", 1000, 100, 10, 6),
    "cnn": Workload("cnn", 100, 10, 50, 4),
}


def network(name):
    filters, widths = {
        "linear": ([], [784, 10]),
        "mlp": ([], [784, 64, 10]),
        "lenet": ([(1, 6), (6, 16)], [256, 120, 84, 10]),
        "cnn": ([(1, 32), (32, 64)], [1024, 512, 10]),
    }[name]
    layers = [m for f in filters for m in (nn.Conv2d(*f, 5), nn.ReLU(), nn.MaxPool2d(2))]
    dense = [m for k in range(len(widths) - 1) for m in (nn.Linear(*widths[k : k + 2]), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), *dense[:-1]).to(DEVICE)


@functools.cache
def samples(folder, split):
    """Scaled and shuffled already, so that a client's share is a slice."""
    arrays = (np.load(f"{folder}/{split}-{part}.npy", mmap_mode="c") for part in "xy")
    return tuple(torch.from_numpy(array).to(DEVICE) for array in arrays)


def share(folder, workload, client):
    size = 60_000 // workload.clients
    return [part[client * size : (client + 1) * size] for part in samples(folder, "train")]


def batches(inputs, labels, batch_size):
    for rows in torch.randperm(len(inputs), device=DEVICE).split(batch_size):
        yield inputs[rows], labels[rows]


def round_done():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    print("round ", file=sys.stderr, flush=True)


@torch.no_grad()
def report_accuracy(model, folder):
    inputs, labels = samples(folder, "test")
    predicted = torch.cat([model(part).argmax(dim=1) for part in inputs.split(250)])
    print(f"test accuracy {(predicted == labels).float().mean():.4f}")
