"""DP-SGD: the seconds of a round in fedsim, and in Opacus with a loop over the clients.

    python benchmarks/dp_sgd.py

Both train the same network on the same random images, with Poisson batches of the same mean size,
for one epoch a round, on all cores. The figure is the best round after the first.
"""

import copy
import tempfile
import time
import warnings
from itertools import pairwise

import torch
from fedsim.scenarios.dp_sgd_mnist import network
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from timing import header, in_turns, row
from torch import nn

import fedsim

ROUNDS, RATE, CLIP, NOISE = 3, 0.1, 1.5, 1.3


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


# The network, the clients, each one's samples, and the batch size.
CASES = [(mlp, 100, 60, 10), (network, 100, 60, 10), (network, 4, 2400, 240)]


def ours(model, data, clients, batch_size):
    scenario = {
        "rounds": ROUNDS,
        "data": {"test_fraction": 0},
        "partition": {"clients": clients},
        "client": {"batch_size": batch_size, "lr": RATE},
        "server": {"evaluate_every": ROUNDS},
        "privacy": {"unit": "sample", "clip_norm": CLIP, "noise_multiplier": NOISE},
    }
    ends = []
    with tempfile.TemporaryDirectory() as out:
        note = lambda _: ends.append(time.perf_counter())  # noqa: E731
        fedsim.run(scenario, model=model, data=data, callback=note, out=out, quiet=True)
    return min(b - a for a, b in pairwise(ends))


def opacus(model, data, clients, batch_size, ghost):
    """The module is wrapped once and batches are plain slices, which both favour Opacus."""
    local, loss = copy.deepcopy(model), nn.CrossEntropyLoss()
    sgd = torch.optim.SGD(local.parameters(), lr=RATE)
    terms = {"noise_multiplier": NOISE, "max_grad_norm": CLIP, "expected_batch_size": batch_size}
    if ghost:
        wrapped = GradSampleModuleFastGradientClipping(local, max_grad_norm=CLIP)
        optimizer = DPOptimizerFastGradientClipping(sgd, **terms)
        loss = DPLossFastGradientClipping(wrapped, optimizer, loss)
    else:
        wrapped, optimizer = GradSampleModule(local), DPOptimizer(sgd, **terms)
    state, seconds = copy.deepcopy(local.state_dict()), []
    for _ in range(ROUNDS):
        started, total = time.perf_counter(), dict.fromkeys(state, 0)
        for inputs, labels in zip(*(part.chunk(clients) for part in data), strict=True):
            local.load_state_dict(state)
            for _ in range(len(inputs) // batch_size):
                if (chosen := torch.rand(len(inputs)) < batch_size / len(inputs)).any():
                    optimizer.zero_grad()
                    loss(wrapped(inputs[chosen]), labels[chosen]).backward()
                    optimizer.step()
            total = {name: total[name] + value for name, value in local.state_dict().items()}
        state = {name: value / clients for name, value in total.items()}
        seconds.append(time.perf_counter() - started)
    return min(seconds[1:])


def main():
    warnings.simplefilter("ignore")
    header("Network", "Clients x samples", "Batch", "fedsim", "Opacus", "Opacus, ghost clipping")
    for build, clients, samples, batch_size in CASES:
        data = torch.randn(clients * samples, 1, 28, 28), torch.arange(clients * samples) % 10
        case = build(), data, clients, batch_size
        times = in_turns(
            {
                "fedsim": lambda case=case: ours(*case),
                "hooks": lambda case=case: opacus(*case, ghost=False),
                "ghost": lambda case=case: opacus(*case, ghost=True),
            }
        )
        row(build.__name__, f"{clients} x {samples}", batch_size, *map(min, times.values()))


if __name__ == "__main__":
    main()
