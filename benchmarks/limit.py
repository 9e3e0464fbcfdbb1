"""Whole rounds of `fedsim run`, as multiples of the time that their arithmetic takes the best BLAS.

python benchmarks/limit.py [--data FOLDER] [--backend NAME] [--cases NAME...]
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from rivals.workloads import LEARNING_RATE, WORKLOADS, Workload
from rivals.zoo import network
from timing import fedsim_run, header, in_turns, row
from torch.utils.flop_counter import FlopCounterMode

from fedsim.training.backends.compiled.llvm.target import Target

RIVALS = Path(__file__).parent / "rivals"
SECONDS_A_CASE, GUESSED_RATE = 5, 2e11
# As on a processor without AVX-512, for fedsim and for each BLAS.
AVX2 = {"FEDSIM_VECTOR_BITS": "256", "OPENBLAS_CORETYPE": "Haswell"}
AVX2 |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
HARD = {"partition.kind": "dirichlet", "partition.alpha": 0.5, "client.momentum": 0.5}
SCAFFOLD, INSA = (
    {"strategy.name": "scaffold"},
    {"strategy.name": "fedadmm-insa", "client.epochs": 5},
)
PFL = {"data.name": f"{RIVALS}/workloads.py:random_samples", "data.workload": "pfl-cifar"}
PFL |= {"data.path": None, "server.evaluate_every": 10}


class Case(NamedTuple):
    workload: Workload
    keys: dict = {}
    image: tuple = (1, 28, 28)


def with_dropout(name):
    return WORKLOADS[name]._replace(model=f"{name}-dropout")


CASES = {
    **{name: Case(WORKLOADS[name]) for name in ("logreg", "mlp", "lenet", "cnn")},
    "mlp-scaffold": Case(with_dropout("mlp"), HARD | SCAFFOLD),
    "mlp-insa": Case(with_dropout("mlp"), HARD | INSA),
    "lenet-scaffold": Case(with_dropout("lenet"), HARD | SCAFFOLD),
    "lenet-insa": Case(with_dropout("lenet"), HARD | INSA),
    "niid-bench": Case(
        Workload("lenet", 10, 10, 64, 0), HARD | {"client.momentum": 0.9, "client.lr": 0.01}
    ),
    "pfl-cifar": Case(WORKLOADS["pfl-cifar"], PFL | {"client.lr": 0.1}, (3, 32, 32)),
}


def sgemm_rates(environment):
    command = [sys.executable, Path(__file__).with_name("sgemm.py")]
    return json.loads(subprocess.check_output(command, env=environment))


def operations(model, image):
    """For a sample's outputs, and for its gradient."""
    with FlopCounterMode(display=False) as counter:
        outputs = network(model)(torch.zeros(1, *image))
        forward = counter.get_total_flops()
        outputs.sum().backward()
    return forward, counter.get_total_flops()


def measured(case, options, environment):
    workload = case.workload
    keys = {
        "model.name": f"{RIVALS}/zoo.py:network",
        "model.architecture": workload.model,
        "partition.clients": workload.clients,
        "server.clients_per_round": workload.cohort,
        "server.evaluate_every": 0,
        "client.batch_size": workload.batch_size,
        "client.lr": LEARNING_RATE,
        "runtime.device": "cpu",
        "runtime.backend": options.backend,
        "data.path": options.data,
    }
    keys = {key: value for key, value in (keys | case.keys).items() if value is not None}
    forward, both = operations(workload.model, case.image)
    guess = 2 * both * 60_000 * workload.cohort / workload.clients / GUESSED_RATE + 0.005
    guess *= keys.get("client.epochs", 1)
    rounds = max(int(SECONDS_A_CASE / guess), keys["server.evaluate_every"], 4) + 2
    run = fedsim_run("fashion-mlp", keys | {"rounds": rounds}, environment)
    timed = run.metrics[1:-1]
    gradients = sum(line["gradient_evaluations"] for line in timed)
    predictions = 10_000 * sum("test_loss" in line for line in timed)
    return run.seconds(without_last=True), (gradients * both + predictions * forward) / len(timed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="the folder with Fashion-MNIST; default: download it")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_known_args()[0]
    widths = [{}, AVX2] if Target.of_host().vector_bits > 256 else [{}]
    for environment in (os.environ | width for width in widths):
        cases = {
            name: partial(measured, CASES[name], options, environment) for name in options.cases
        }
        results = in_turns({"sgemm": partial(sgemm_rates, environment)} | cases)
        rate, library = max((r, name) for own in results.pop("sgemm") for name, r in own.items())
        bits = environment.get("FEDSIM_VECTOR_BITS") or Target.of_host().vector_bits
        print(f"\nWith {bits} bits, {library} reaches {rate / 1e9:.0f} GFLOP/s.")
        header("Case", "Seconds a round", "Slowest run", "Arithmetic", "Times the limit")
        for name, runs in results.items():
            (seconds, work), (slowest, _) = min(runs), max(runs)
            row(name, seconds, slowest, work / rate, seconds * rate / work)


if __name__ == "__main__":
    main()
