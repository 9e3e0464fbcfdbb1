"""Seconds a round with one feature on, through each interface, and the seconds of whole commands.

python benchmarks/features.py [--data FOLDER] [--features NAME...] [--suites NAME...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from compare import RIVALS, export
from timing import fedsim_run, header, in_turns, row, timed

import fedsim

FEATURES = {
    "FedAvg": {},
    "FedADMM-InSa": {"strategy.name": "fedadmm-insa"},
    "SCAFFOLD": {"strategy.name": "scaffold"},
    "Ditto": {"strategy.name": "ditto"},
    "FedSAM": {"strategy.name": "fedsam"},
    "MOON": {"strategy.name": "moon"},
    "Top-k": {"compression.kind": "top-k"},
    "Quantisation": {"compression.kind": "quantize"},
    "Noise on the client": {"privacy.noise_at": "client", "privacy.noise_multiplier": 0.001},
    "DP-SGD": {"privacy.unit": "sample", "privacy.noise_multiplier": 1},
    "Krum": {"strategy.name": "krum"},
    "Median": {"strategy.name": "median"},
    "Geometric median": {"strategy.name": "geometric-median"},
    "Secure aggregation": {"server.secure_aggregation": True},
}
SMALL = {"data.name": "digits", "partition.clients": 20, "server.clients_per_round": 10}
ROUNDS, SLOW_ROUNDS, RUNS_OF_A_SWEEP, ROWS = 42, 6, 40, 100_000


def large(options, feature):
    rounds = SLOW_ROUNDS if feature == "Secure aggregation" else ROUNDS
    path = {"data.path": options.data} if options.data else {}
    return FEATURES[feature] | path | {"rounds": rounds, "runtime.device": "cpu"}


def by_command(keys):
    return fedsim_run("fashion-mlp", keys).seconds(without_last=True)


def from_python(keys):
    ends = []
    with tempfile.TemporaryDirectory() as out:
        note = lambda _: ends.append(time.perf_counter())  # noqa: E731
        fedsim.run("fashion-mlp", overrides=keys, callback=note, out=out, quiet=True)
    return float(np.diff(ends[:-1]).mean())


def against_the_loop(options, folder):
    export(options.data, folder)
    command = [sys.executable, RIVALS / "plain_loop.py", "mlp", folder]
    contenders = {"loop": lambda: timed(command).seconds()}
    for feature in options.features:
        keys = large(options, feature) | {"server.evaluate_every": 0}
        contenders[feature] = partial(by_command, keys)
    best = {name: min(seconds) for name, seconds in in_turns(contenders, turns=2).items()}
    print(f"\nA plain loop of bare FedAvg takes {best['loop']:.3f} s a round.")
    header("Feature", "Seconds a round", "Times faster than that loop")
    for feature in options.features:
        row(feature, best[feature], best["loop"] / best[feature])


def interfaces(options, _):
    """Every round is evaluated, and there is a checkpoint each second."""
    ways = ["command", "Python", "Ray"]
    header("Feature", *(f"{size}: {way}" for size in ("Small", "Large") for way in ways))
    on_ray = {"runtime.kind": "ray", "runtime.workers": 2}
    for feature in options.features:
        cells = []
        for keys in (FEATURES[feature] | SMALL | {"rounds": ROUNDS}, large(options, feature)):
            keys = keys | {"runtime.checkpoint_seconds": 1, "runtime.device": "cpu"}
            cells += [by_command(keys), from_python(keys), by_command(keys | on_ray)]
        row(feature, *cells)


def commands(_, folder):
    def seconds(*arguments):
        started, command = time.perf_counter(), [sys.executable, "-m", "fedsim", *arguments]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - started

    values = np.random.default_rng(0).normal(size=(ROWS, 10))
    table = np.c_[values, values[:, 0] > 0]
    names = ",".join([*"abcdefghij", "label"])
    np.savetxt(
        Path(folder, "rows.csv"), table, ["%.4f"] * 10 + ["%d"], ",", header=names, comments=""
    )
    data = ["--set=data.name=table", "--set=data.path=rows.csv", "--set=data.target=label"]
    seconds("run", "demo", *data, "--set=rounds=1", "--out=table")
    header("Command", "Seconds")
    empty = os.environ | {"FEDSIM_CACHE": str(Path(folder, "cache"))}
    for cache in ("an empty", "a full"):
        first = fedsim_run("demo", {"rounds": 2}, empty).moments[0]
        row(f"The demo's first round, with {cache} cache", first)
    row("The whole demo", seconds("run", "demo", "--out=demo"))
    sweep = ["demo", "--set=rounds=5", f"--seeds={RUNS_OF_A_SWEEP}", "--out=sweep"]
    row(f"A sweep of {RUNS_OF_A_SWEEP} demos of 5 rounds", seconds("sweep", *sweep))
    row("Its report", seconds("report", "sweep"))
    row(f"Predictions for {ROWS:,} rows", seconds("predict", "table", "rows.csv", "--out=out.csv"))


def main():
    suites = {suite.__name__: suite for suite in (against_the_loop, interfaces, commands)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="the folder with Fashion-MNIST; default: download it")
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--suites", nargs="+", choices=suites, default=list(suites))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.suites:
            suites[name](options, folder)


if __name__ == "__main__":
    main()
