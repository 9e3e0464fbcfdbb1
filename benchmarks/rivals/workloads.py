"""What the rivals share: the workloads, models and data. It needs only PyTorch."""

import functools
import itertools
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
    "resnet": Workload("resnet", 1000, 4, 20, 5),
}


def network(architecture):
    if architecture == "resnet":
        return resnet18().to(DEVICE)
    if architecture == "pfl":
        convolutions = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()
        pooled = nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()
        dense = nn.Linear(12544, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)
        return nn.Sequential(*convolutions, *pooled, *dense).to(DEVICE)
    name, _, dropout = architecture.partition("-")
    filters, widths = {
        "linear": ([], [784, 10]),
        "mlp": ([], [784, 64, 10]),
        "lenet": ([(1, 6), (6, 16)], [256, 120, 84, 10]),
        "cnn": ([(1, 32), (32, 64)], [1024, 512, 10]),
    }[name]
    layers = [m for f in filters for m in (nn.Conv2d(*f, 5), nn.ReLU(), nn.MaxPool2d(2))]
    layers += [nn.Flatten(), nn.Linear(*widths[:2])]
    for before, after in itertools.pairwise(widths[1:]):
        layers += [nn.ReLU(), *[nn.Dropout(0.5)] * bool(dropout), nn.Linear(before, after)]
    return nn.Sequential(*layers).to(DEVICE)


def normalised(inputs, outputs, size=3, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(2, outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        first, second = normalised(inputs, outputs, 3, stride), normalised(outputs, outputs)
        self.branch = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = nn.Identity() if stride == 1 else normalised(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet18():
    """With GroupNorm, and the stem for small images."""
    blocks = [
        Block(*pair) for pair in itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(normalised(1, 64), nn.ReLU(), *blocks, *head)


def random_cifar():
    """CIFAR-10's shapes, which is all that a timing needs."""
    generator = torch.Generator().manual_seed(0)
    return {
        split: (torch.randn(size, 3, 32, 32, generator=generator), torch.arange(size) % 10)
        for split, size in (("train", 50_000), ("test", 10_000))
    }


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
