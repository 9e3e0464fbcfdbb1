"""Seconds a round on Fashion-MNIST: fedsim, Flower's simulator, pfl-research and a plain loop.

python benchmarks/compare.py [--data FOLDER] [--pfl PYTHON] [--suites NAME...]
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rivals.workloads import LEARNING_RATE, WORKLOADS, random_samples
from timing import fedsim_run, header, in_turns, row, timed

from fedsim.data.dataset import load_dataset
from fedsim.data.partitions import Dirichlet
from fedsim.data.source import Wanted
from fedsim.data.sources.mnist import FashionMnist
from fedsim.experiments.scenario.sections import STRATEGY

RIVALS = Path(__file__).parent / "rivals"
LONG_ENOUGH_FOR_A_CHECKPOINT = 35
SMALL = ["logreg", "mlp", "lenet", "cnn"]
METHODS = ["unequal", "scaffold", "isgd", "fedadmm-insa", "fedper", "ditto", "fedsam", "fedbuff"]
UNEQUAL = {"partition.kind": "dirichlet", "partition.alpha": 0.1}


def export(data_path, folder):
    data = load_dataset(FashionMnist(path=data_path), Wanted())
    for split, held in (("train", data.train), ("test", data.held_out["test"])):
        shuffled = held[np.random.default_rng(0).permutation(len(held))]
        for part, values in zip(
            "xy", data.spec.prepare(shuffled, torch.float32).tensors, strict=True
        ):
            np.save(f"{folder}/{split}-{part}.npy", values.numpy())
    owners, _ = Dirichlet(clients=1000, alpha=UNEQUAL["partition.alpha"]).split(data, 0)
    np.save(f"{folder}/sizes.npy", np.bincount(owners))
    Path(folder, "insa.json").write_text(
        json.dumps(STRATEGY.resolve("fedadmm-insa")().model_dump())
    )
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray probes cloud services


def exported(name, fashion):
    """The folder from which the rivals read this workload's samples."""
    if WORKLOADS[name].shape is None:
        return fashion
    folder = Path(fashion, name)
    folder.mkdir()
    for split, tensors in random_samples(name).items():
        for part, values in zip("xy", tensors, strict=True):
            np.save(folder / f"{split}-{part}.npy", values.numpy())
    return folder


def fedsim(options, workload, rounds, **keys):
    keys = {"runtime.device": "cpu"} | keys
    keys |= {
        "rounds": rounds,
        "model.name": f"{RIVALS / 'zoo.py'}:network",
        "model.architecture": workload.model,
        "partition.clients": workload.clients,
        "server.clients_per_round": workload.cohort,
        "server.evaluate_every": 0,
        "client.batch_size": workload.batch_size,
        "client.lr": LEARNING_RATE,
    }
    if workload.shape is not None:
        keys["data.name"] = f"{RIVALS / 'workloads.py'}:random_samples"
        keys["data.workload"] = workload.model
    elif options.data:
        keys["data.path"] = options.data
    return fedsim_run("fashion-mlp", keys)


def rivals(options, folder):
    offline = {"HOME": folder, "PYTHONPATH": str(RIVALS), "RAY_USAGE_STATS_ENABLED": "0"}
    offline |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    programs = {
        "plain loop": (sys.executable, "plain_loop.py"),
        "pfl": (options.pfl, "pfl_research.py"),
        "Flower": (sys.executable, "flower_simulator.py"),
    }
    header("Workload", "Contender", "Seconds a round", "Times fedsim's", "Accuracy", "Peak GB")
    for name in options.workloads:
        workload = WORKLOADS[name]
        short = fedsim(options, workload, workload.rounds)
        rounds = 3 + int(LONG_ENOUGH_FOR_A_CHECKPOINT / short.seconds(without_last=True))
        long = fedsim(options, workload, rounds)
        ours = long.seconds(without_last=True)
        row(name, "fedsim", ours, 1, short.accuracy, long.peak)
        for rival, (python, script) in programs.items():
            if python:
                run = timed([python, RIVALS / script, name, folder], os.environ | offline)
                row(name, rival, run.seconds(), run.seconds() / ours, run.accuracy, run.peak)


def resnet(options, folder):
    workload = WORKLOADS["resnet"]
    command = [sys.executable, RIVALS / "plain_loop.py", "resnet", folder]
    untested = {"data.test_size": 10}
    contenders = {
        "fedsim": lambda: fedsim(options, workload, workload.rounds, **untested),
        "plain loop": lambda: timed(command),
        "channels last": lambda: timed(command, os.environ | {"BENCHMARK_CHANNELS_LAST": "1"}),
    }
    header("ResNet-18 with GroupNorm", "Seconds a round", "Slowest run")
    for name, runs in in_turns(contenders).items():
        seconds = [run.seconds(without_last=True) for run in runs]
        row(name, min(seconds), max(seconds))


def methods(options, folder):
    header("Case", "Epochs at most", "Plain loop", "fedsim", "Ratio")
    cohort = WORKLOADS["mlp"].cohort
    for method in options.methods:
        epochs, workload = 5 if method == "fedadmm-insa" else 1, WORKLOADS["mlp"]
        keys = UNEQUAL if method == "unequal" else {"strategy.name": method}
        if method == "fedbuff":
            keys["strategy.buffer_size"], workload = cohort, workload._replace(cohort=2 * cohort)
        command = [sys.executable, RIVALS / "plain_loop.py", "mlp", folder, method, epochs, 11]
        ours = partial(fedsim, options, workload, 62, **keys, **{"client.epochs": epochs})
        runs = in_turns({"plain": partial(timed, command), "fedsim": ours})
        plain, fast = (min(run.seconds(without_last=True) for run in own) for own in runs.values())
        row(method, epochs, plain, fast, plain / fast)


def savings(options, folder):
    header("Case", "Strategy", "Epochs a round", "Seconds a round", "Loss")
    fashion = {"data.name": "fashion-mnist", "rounds": 50}
    fashion |= {"data.path": options.data} if options.data else {}
    cases = {
        "ridge": ("admm-ridge", {"rounds": 12}),
        "mlp, penalty 0.1": ("admm-mnist-mlp", fashion | {"strategy.penalty": 0.1}),
        "mlp, penalty 1": ("admm-mnist-mlp", fashion),
    }
    for case, (scenario, keys) in cases.items():
        for method in ("fedadmm", "fedadmm-insa"):
            more = {"strategy.name": method, "runtime.device": "cpu", "server.evaluate_every": 0}
            run = fedsim_run(scenario, keys | more)
            row(
                case, method, run.epochs // keys["rounds"], run.seconds(without_last=True), run.loss
            )


def ray(options, folder):
    header("Runtime", "Seconds a round of cnn")
    for kind in ("local", "ray"):
        run = fedsim(options, WORKLOADS["cnn"], 6, **{"runtime.kind": kind, "runtime.workers": 2})
        row(kind, run.seconds(without_last=True))


def main():
    suites = {suite.__name__: suite for suite in (rivals, resnet, methods, savings, ray)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="the folder with Fashion-MNIST; default: download it")
    parser.add_argument(
        "--pfl", help="the Python of an environment with pfl; default: leave it out"
    )
    parser.add_argument("--workloads", nargs="+", choices=SMALL, default=SMALL)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--suites", nargs="+", choices=suites, default=list(suites))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        export(options.data, folder)
        for name in options.suites:
            suites[name](options, folder)


if __name__ == "__main__":
    main()
