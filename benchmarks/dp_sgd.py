"""DP-SGD: the seconds of a round in fedsim, and in Opacus with a loop over the clients.

    python benchmarks/dp_sgd.py
    python benchmarks/dp_sgd.py hf:distilbert/distilbert-base-uncased hf:distilbert/distilgpt2

Both train the same network on the same random images, with Poisson batches of the same mean size,
for one epoch a round, on all cores. The figure is the best round after the first.

With names of models, both train LoRA adapters and a head for two classes on one client's random
texts, and the figure is the seconds for each sample drawn. The texts all have the greatest length,
or else any length up to it, which Opacus pads to the longest of a batch.
"""

import copy
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import pairwise, product
from pathlib import Path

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
TEXTS, TOKENS = 16, 64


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


def write_texts(path, shortest):
    """Each of these words is one token."""
    words, generator = ["the", "film", "was", "good", "bad"], torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, TOKENS + 1, (TEXTS,), generator=generator).tolist()
    texts = [" ".join(words[(row + n) % 5] for n in range(own)) for row, own in enumerate(lengths)]
    path.write_text("text,label\n" + "".join(f"{t},{'ab'[n % 2]}\n" for n, t in enumerate(texts)))
    return texts


def lora_scenario(name, path):
    """Every text is in every batch, so that both do the same work."""
    return {
        "rounds": ROUNDS,
        "data": {"name": "text", "path": str(path), "length": TOKENS, "test_fraction": 0},
        "model": {"name": name, "task": "classification", "lora": {"rank": 8}},
        "partition": {"clients": 1},
        "client": {"batch_size": "full", "lr": RATE},
        "server": {"evaluate_every": ROUNDS},
        "privacy": {"unit": "sample", "clip_norm": CLIP, "noise_multiplier": NOISE},
    }


def our_lora(scenario):
    with tempfile.TemporaryDirectory() as out:
        rows = fedsim.run(scenario, out=out, quiet=True).metrics
    return min(row["seconds"] for row in rows[1:]) / TEXTS


def opacus_lora(model, batch):
    wrapped, seconds = GradSampleModule(copy.deepcopy(model).train()), []
    sgd = torch.optim.SGD([value for value in wrapped.parameters() if value.requires_grad], RATE)
    optimizer = DPOptimizer(
        sgd, noise_multiplier=NOISE, max_grad_norm=CLIP, expected_batch_size=TEXTS
    )
    for _ in range(ROUNDS):
        started = time.perf_counter()
        optimizer.zero_grad()
        wrapped(**batch, labels=torch.arange(TEXTS) % 2).loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - started)
    return min(seconds[1:]) / TEXTS


def compare_lora(names):
    from transformers import AutoTokenizer

    header("Model", "Tokens", "fedsim", "Opacus")
    for name, shortest in product(names, (TOKENS, 8)):
        with tempfile.TemporaryDirectory() as folder:
            texts = write_texts(path := Path(folder, "texts.csv"), shortest)
            scenario = lora_scenario(name, path)
            model = fedsim.run(scenario | {"rounds": 0}, out=f"{folder}/start", quiet=True).model
            tokenizer = AutoTokenizer.from_pretrained(name.removeprefix("hf:"))
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            cut = {"padding": True, "truncation": True, "max_length": TOKENS}
            encoded = tokenizer(texts, return_tensors="pt", **cut)
            batch = {key: encoded[key] for key in ("input_ids", "attention_mask")}
            contenders = {
                "fedsim": partial(our_lora, scenario),
                "hooks": partial(opacus_lora, model, batch),
            }
            times = in_turns(contenders, turns=2)
        tokens = TOKENS if shortest == TOKENS else f"{shortest} to {TOKENS}"
        row(name, tokens, *map(min, times.values()))


def compare_networks():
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
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        compare_lora(sys.argv[1:])
    else:
        compare_networks()
