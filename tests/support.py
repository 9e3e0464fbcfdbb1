"""Small federations with known answers, and ways to drive the real command."""

import gzip
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

from fedsim.cli.app import app
from fedsim.experiments.scenario.sections import STRATEGY

REPOSITORY = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "fedsim"]
NEEDS_NEW_VMAP = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="with an older PyTorch, fedsim may take the loop for this"
)


class Point(nn.Module):
    """Predicts its parameter. With half-mse, a client whose targets are c has (x - c)^2 / 2."""

    def __init__(self, start=0.0, dtype=torch.float64):
        super().__init__()
        self.x = nn.Parameter(torch.tensor([start], dtype=dtype))

    def forward(self, inputs):
        return self.x.expand(len(inputs), 1)


def by_client(inputs, targets):
    """Data in which client i owns inputs[i] and targets[i]."""
    owners = [client for client, own in enumerate(targets) for _ in own]
    return {"train": (torch.cat(inputs), torch.cat(targets)), "client": owners}


def quadratics(centres, sizes=None):
    sizes = sizes or [1] * len(centres)
    targets = [
        torch.full((n,), c, dtype=torch.float64) for c, n in zip(centres, sizes, strict=True)
    ]
    return by_client([torch.zeros(n, 1) for n in sizes], targets)


OWN_CLIENTS = {"partition.kind": "column", "data.test_fraction": 0}
QUADRATIC = OWN_CLIENTS | {"model.loss": "half-mse", "client.batch_size": "full", "rounds": 1}


def blobs(samples=90, features=5, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(samples) % classes
    centres = 2 * torch.randn(classes, features, generator=generator)
    return centres[labels] + torch.randn(samples, features, generator=generator), labels


def cli(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def invoke(*arguments):
    """The command in this process, which saves its start-up."""
    return CliRunner().invoke(app, list(map(str, arguments)))


def sets(overrides):
    return [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]


def wait_for_rounds(process, folder, rounds):
    deadline = time.monotonic() + 120
    metrics = Path(folder, "metrics.jsonl")
    while not (metrics.exists() and metrics.read_text().count("\n") >= rounds):
        assert process.poll() is None, "the run ended early"
        assert time.monotonic() < deadline
        time.sleep(0.01)


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def checkpoint(folder):
    """The server's tensors, with each client's latest state as `clients` and `client/NAME`."""
    tensors, latest = load_file(Path(folder, "checkpoint.safetensors")), {}
    for number in tensors["segments"].tolist():
        segment = load_file(Path(folder, f"states/segment-{number}.safetensors"))
        for row, client in enumerate(segment["clients"].tolist()):
            latest[client] = {name: values[row] for name, values in segment.items()}
    rows = [latest[client] for client in sorted(latest)]
    return tensors | {name: torch.stack([row[name] for row in rows]) for name in (rows or [{}])[0]}


def untimed_metrics(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def assert_identical(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)
    assert untimed_metrics(folder) == untimed_metrics(other)


def assert_agree(folder, other, tolerance=1e-5):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=tolerance)


def write_mnist(folder, train=40, test=10):
    """Random images in the IDX format; returns the training images and labels."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    arrays = {}
    for prefix, count in (("t10k", test), ("train", train)):
        arrays = {
            "images-idx3": random.integers(0, 256, (count, 28, 28), dtype=np.uint8),
            "labels-idx1": np.arange(count, dtype=np.uint8) % 10,
        }
        for kind, array in arrays.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{prefix}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return tuple(arrays.values())


def write_cifar(folder, each=8):
    """Random records in CIFAR-10's binary format; returns those of the test batch."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = random.integers(0, 256, (each, 3073), dtype=np.uint8)
        records[:, 0] = np.arange(each) % 10
        (folder / f"{name}.bin").write_bytes(records.tobytes())
    return records


def write_reviews(path, count=150, labels=("negative", "positive")):
    """Texts of unequal lengths, in which one word gives the label."""
    random, lines = np.random.default_rng(0), ["text,label"]
    for row in range(count):
        words = [*random.choice(["plot", "film", "actor", "music", "the"], random.integers(2, 8))]
        words.append(("awful", "great")[row % 2])
        lines.append(f"{' '.join(random.permutation(words))},{labels[row % 2]}")
    path.write_text("\n".join(lines))


def own_points(result):
    """Every client's final point on an analytic objective."""
    return load_file(result.folder / "clients.safetensors")["x"]


def watched(name, **options):
    """A strategy whose clients' models are appended to the returned list after each round."""
    history = []

    class Watched(STRATEGY.resolve(name)):
        def aggregate(self, server, replies):
            result = super().aggregate(server, replies)
            models = server.rows("models", torch.arange(len(server.federation.sizes)))
            history.append(models.index_copy_(0, replies.clients, result.rows["models"]))
            return result

    return Watched(**options), history


def on_quadratic(rounds, lr, clients=None, **options):
    keys = {"data.name": "quadratic", "rounds": rounds, "client.lr": lr, "server.evaluate_every": 0}
    return keys | {"partition.clients": clients} | {f"data.{k}": v for k, v in options.items()}


def write_from_the_manual(page):
    """Save the page's first Python example under the name that it begins with."""
    text = (REPOSITORY / f"docs/how-to/{page}.md").read_text()
    Path(f"{page}.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
