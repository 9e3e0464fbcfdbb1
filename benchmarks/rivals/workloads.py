"""What the rivals share: the workloads and their data. It needs only PyTorch."""

import functools
import os
import sys
from typing import NamedTuple

import numpy as np
import torch

LEARNING_RATE = 0.05
DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")


class Shape(NamedTuple):
    """Of random samples, which are all that a timing needs."""

    samples: int
    inputs: tuple
    classes: int
    vocabulary: int = 0
    test_samples: int = 160


class Workload(NamedTuple):
    model: str
    clients: int
    cohort: int
    batch_size: int
    rounds: int
    shape: Shape | None = None
    """Left out: Fashion-MNIST."""


WORKLOADS = {
    "logreg": Workload("linear", 10_000, 1000, 6, 3),
    "mlp": Workload("mlp", 1000, 100, 10, 8),
    "lenet": Workload("lenet", 1000, 100, 10, 6),
    "cnn": Workload("cnn", 100, 10, 50, 4),
    "resnet": Workload("resnet", 1000, 4, 20, 5),
    "pfl-cifar": Workload("pfl-cifar", 1000, 50, 10, 6, Shape(50_000, (3, 32, 32), 10, 0, 10_000)),
    "resnet20": Workload("resnet20", 100, 8, 20, 6, Shape(6000, (3, 32, 32), 10)),
    "cnn_bn": Workload("cnn_bn", 200, 20, 10, 6, Shape(12_000, (1, 28, 28), 10)),
    "har_conv1d": Workload("har_conv1d", 100, 30, 10, 6, Shape(6000, (9, 128), 6)),
    "char_lstm": Workload("char_lstm", 100, 6, 10, 6, Shape(3000, (80,), 80, vocabulary=80)),
    "gru": Workload("gru", 100, 20, 10, 6, Shape(4000, (64, 9), 6)),
    "encoder": Workload("encoder", 200, 20, 8, 6, Shape(8000, (32,), 2, vocabulary=2000)),
    "ode": Workload("ode", 200, 50, 10, 4, Shape(12_000, (20,), 4)),
    "tabular": Workload("tabular", 500, 100, 10, 4, Shape(30_000, (20,), 4)),
    "bag": Workload("bag", 500, 50, 8, 6, Shape(20_000, (30,), 2, vocabulary=20_000)),
    "mixer": Workload("mixer", 100, 10, 16, 5, Shape(6400, (1, 28, 28), 10)),
    "mobilenet": Workload("mobilenet", 50, 4, 32, 5, Shape(4800, (3, 32, 32), 10)),
    "tcn": Workload("tcn", 200, 30, 8, 5, Shape(6000, (3, 100), 5)),
    "gpt": Workload("gpt", 20, 4, 8, 4, Shape(480, (128,), 4, vocabulary=5000)),
    "wide_mlp": Workload("wide_mlp", 50, 6, 64, 5, Shape(16_000, (600,), 100)),
}


def random_samples(workload):
    shape, generator = WORKLOADS[workload].shape, torch.Generator().manual_seed(0)

    def drawn(count):
        size = (count, *shape.inputs)
        if shape.vocabulary:
            return torch.randint(shape.vocabulary, size, generator=generator)
        return torch.randn(size, generator=generator)

    counts = {"train": shape.samples, "test": shape.test_samples}
    return {split: (drawn(n), torch.arange(n) % shape.classes) for split, n in counts.items()}


@functools.cache
def samples(folder, split):
    """Scaled and shuffled already, so that a client's share is a slice."""
    arrays = (np.load(f"{folder}/{split}-{part}.npy", mmap_mode="c") for part in "xy")
    return tuple(torch.from_numpy(array).to(DEVICE) for array in arrays)


def share(folder, workload, client):
    train = samples(folder, "train")
    size = len(train[0]) // workload.clients
    return [part[client * size : (client + 1) * size] for part in train]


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
