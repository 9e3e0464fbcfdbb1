"""`fedadmm-cohort` at its defaults against tuned baselines, at equal gradients and equal bytes.

python benchmarks/admm.py --imdb FOLDER             # the comparison
python benchmarks/admm.py --parts --mnist FOLDER    # what each part of the method adds

Finished runs are kept in --out, so the study can be interrupted. Empty it when the code changes.
"""

import argparse
import hashlib
import json
import logging
import math
import tempfile
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import mean, stdev

from timing import header, row

import fedsim
from fedsim.data.reuse import reusing_data
from fedsim.experiments.runs.divergence import DivergedError
from fedsim.experiments.runs.lifecycle import start_run
from fedsim.experiments.runs.request import Request
from fedsim.experiments.scenario.sections import STRATEGY

SEEDS = (0, 1, 2)
EVALUATIONS, SCORED = 10, 3
"""A run's score is the mean of the last three of its ten evaluations, since single ones swing."""
HOPELESS = 0.005
"""A candidate that trails the best by so much on the seeds so far is spared the others."""


def setting(data, partition, model, *, cohort=10, epochs=2, batch=20, rounds=40):
    return {
        "rounds": rounds,
        "data": data,
        "partition": partition,
        "model": model,
        "client.epochs": epochs,
        "client.batch_size": batch,
        "server.clients_per_round": cohort,
    }


def dirichlet(alpha, clients=100):
    return {"kind": "dirichlet", "clients": clients, "alpha": alpha}


def mlp(width):
    return {"name": "mlp", "hidden": [width]}


SHARDS = {"kind": "shards", "clients": 100, "shards_per_client": 2}
LENET = {"name": "lenet"}


def development_settings(mnist_path):
    """Those on which the method's constants were chosen."""

    def mnist(size):
        return {"name": "mnist", "train_size": size} | ({"path": mnist_path} if mnist_path else {})

    digits = {"name": "digits"}
    return {
        "MNIST, Dirichlet 0.1": setting(mnist(20_000), dirichlet(0.1), mlp(32), rounds=50),
        "MNIST, shards": setting(mnist(10_000), SHARDS, mlp(32), epochs=10, batch=50, rounds=50),
        "MNIST, LeNet": setting(mnist(6000), dirichlet(0.2, 50), LENET, cohort=5, batch=10),
        "Digits": setting(digits, dirichlet(0.1, 50), mlp(32), cohort=5, batch=10, rounds=600),
    }


def held_out_settings(imdb_path):
    fashion = {"name": "fashion-mnist", "validation_fraction": 0.1}
    part = fashion | {"train_size": 7500, "validation_fraction": 0.2, "test_size": 3000}
    reviews = {"name": "text", "path": imdb_path, "length": 64, "words": 5000, "test_size": 2500}
    reviews["validation_fraction"] = 0.1
    settings = {
        "MLP, Dirichlet 0.1": setting(fashion, dirichlet(0.1), mlp(64), batch=50),
        "MLP, Dirichlet 1": setting(fashion, dirichlet(1.0), mlp(64), batch=50),
        "MLP, shards": setting(part, SHARDS, mlp(64), epochs=10, batch=50),
        "Linear, all clients": setting(part, dirichlet(0.3, 10), {"name": "linear"}, epochs=1),
        "LeNet": setting(part, dirichlet(0.3), LENET, batch=10),
    }
    if imdb_path:
        model = {"name": "transformer", "dimension": 16, "feed_forward": 32}
        settings["Transformer"] = setting(reviews, dirichlet(1.0), model, epochs=1, batch=16)
    return settings


@dataclass(frozen=True)
class Method:
    strategy: str
    grid: dict = field(default_factory=dict)
    """For each option to tune beside `client.lr`: where to begin, and the ratio of neighbours."""
    vectors: int = 1
    """With two vectors each way it gets half the rounds, of twice the epochs."""

    def keys(self, scenario):
        return scenario | {
            "strategy.name": self.strategy,
            "rounds": scenario["rounds"] // self.vectors,
            "client.epochs": scenario["client.epochs"] * self.vectors,
        }


OURS = Method("fedadmm-cohort")
SCAFFOLD = Method("scaffold", {"strategy.server_lr": (1.0, 1.5)}, vectors=2)
BASELINES = {
    "FedAvg": [Method("fedavg")],
    "SCAFFOLD": [SCAFFOLD],
    # Left out, alpha follows each client's steps. The better of the two forms counts.
    "FedDyn": [Method("feddyn"), Method("feddyn", {"strategy.alpha": (0.1, 3)})],
    "FedAdam": [Method("fedadam", {"strategy.server_lr": (0.02, 2)})],
}
PARTS = {
    "FedAvg": {"strategy.name": "fedavg"},
    "None of the three": {
        "strategy.adaptation": 0,
        "strategy.over_relax": False,
        "strategy.average": False,
    },
    "No adaptation": {"strategy.adaptation": 0},
    "No over-relaxation": {"strategy.over_relax": False},
    "No moving average": {"strategy.average": False},
    "The defaults": {},
}


def with_moving_average(keys):
    """A baseline that trains as ever, and is scored by fedadmm-cohort's average of its models."""

    class Averaged(STRATEGY.resolve(keys["strategy.name"])):
        def server_state(self, federation):
            return super().server_state(federation) | {"latest": federation.start}

        def broadcast(self, server):
            return super().broadcast(server) | {"latest": server.state["latest"]}

        def train(self, cohort, z):
            return super().train(cohort, cohort.received["latest"])

        def aggregate(self, server, replies):
            step = super().aggregate(replace(server, model=server.state["latest"]), replies)
            share = int(replies.sizes.sum()) / server.federation.total_samples
            average = server.model.lerp(step.model, max(share, 0.3, 1 / server.round))
            return fedsim.Aggregate(average, step.keep | {"latest": step.model})

    options = {key.removeprefix("strategy."): keys[key] for key in keys if "strategy." in key}
    del options["name"]
    return Averaged(**options)


class Study:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        # Each seed splits the data its own way, and preparing it takes as long as a run.
        self.contexts = {}
        for seed in SEEDS:
            with reusing_data():
                self.contexts[seed] = copy_context()

    def metrics(self, keys, seed, averaged=False):
        """A run's lines of metrics; none if it diverged."""
        keys = keys | {"seed": seed, "server.evaluate_every": keys["rounds"] // EVALUATIONS}
        name = hashlib.sha256(json.dumps([keys, averaged], sort_keys=True).encode()).hexdigest()
        path = self.folder / f"{name[:16]}.json"
        if not path.exists():
            metrics = self.contexts[seed].run(trained, keys, averaged)
            draft = path.with_suffix(".partial")
            draft.write_text(json.dumps({"keys": keys, "metrics": metrics}))
            draft.replace(path)
        return json.loads(path.read_text())["metrics"]

    def scores(self, keys, metric="test_accuracy", seeds=SEEDS, averaged=False):
        """One for each seed. A run that diverged scores 0."""
        runs = [self.metrics(keys, seed, averaged) for seed in seeds]
        curves = [[line[metric] for line in run if metric in line] for run in runs]
        return [mean(curve[-SCORED:]) if curve else 0.0 for curve in curves]

    def total(self, keys, *metrics):
        runs = [self.metrics(keys, seed) for seed in SEEDS]
        return mean(sum(line[name] for line in run for name in metrics) for run in runs)

    def beats(self, candidate, best):
        for count in range(1, len(SEEDS) + 1):
            new, old = (
                mean(self.scores(keys, "validation_accuracy", SEEDS[:count]))
                for keys in (candidate, best)
            )
            if new < old - HOPELESS:
                return False
        return new > old

    def tuned(self, method, scenario, lr):
        """Climb an unbounded grid until no neighbour is better, so that no edge can be chosen."""
        grid = {"client.lr": (lr, 2)} | method.grid

        def keys_at(point):
            values = (
                first * ratio**n for (first, ratio), n in zip(grid.values(), point, strict=True)
            )
            rounded = (float(f"{value:.4g}") for value in values)
            return method.keys(scenario) | dict(zip(grid, rounded, strict=True))

        best = (0,) * len(grid)
        while True:
            better = (p for p in neighbours(best) if self.beats(keys_at(p), keys_at(best)))
            if (point := next(better, None)) is None:
                return keys_at(best)
            best = point

    def best_of(self, methods, scenario, lr):
        candidates = [self.tuned(method, scenario, lr) for method in methods]
        return max(candidates, key=lambda keys: mean(self.scores(keys, "validation_accuracy")))


def neighbours(point):
    """In two dimensions also along the ridge, where one rate makes up for the other."""
    moves = [(-1,), (1,)]
    if len(point) == 2:
        moves = [(-1, 0), (1, 0), (0, -1), (0, 1), (-1, 1), (1, -1)]
    return [tuple(map(sum, zip(point, move, strict=True))) for move in moves]


def trained(keys, averaged):
    live = {"strategy": with_moving_average(keys)} if averaged else {}
    if averaged:
        keys = {key: value for key, value in keys.items() if "strategy." not in key}
    with tempfile.TemporaryDirectory() as out:
        try:
            return start_run({}, Path(out), Request(keys, live, quiet=True, curves=False)).metrics
        except DivergedError:
            return []


def percent(scores):
    diverged = f" ({scores.count(0)} diverged)" if 0 in scores else ""
    return f"{100 * mean(scores):.1f} ± {100 * stdev(scores):.1f}{diverged}"


def lead(scores, others):
    """In points, with the standard error of the differences between runs of the same seed."""
    differences = [100 * (ours - theirs) for ours, theirs in zip(scores, others, strict=True)]
    return f"{mean(differences):+.1f} ± {stdev(differences) / math.sqrt(len(differences)):.1f}"


def compare(study, name, scenario, more_bytes):
    lr = study.tuned(Method("fedavg"), scenario, 0.1)["client.lr"]
    baselines = {label: study.best_of(forms, scenario, lr) for label, forms in BASELINES.items()}
    best = max(baselines.values(), key=lambda keys: mean(study.scores(keys)))
    others = {
        "Ours, all defaults": OURS.keys(scenario) | {"client.lr": 0.05},
        "Ours, tuned rate": study.tuned(OURS, scenario, lr),
    }
    if more_bytes:
        unbounded = replace(SCAFFOLD, vectors=1)
        others["SCAFFOLD, twice the bytes"] = study.tuned(unbounded, scenario, lr)

    header(name, "Test accuracy", "Lead over the best baseline", "Gradients", "MB", "Chosen")
    for label, keys in (baselines | others).items():
        scores = study.scores(keys)
        gradients = study.total(keys, "gradient_evaluations")
        megabytes = study.total(keys, "bytes_up", "bytes_down") / 1e6
        chosen = [f"{key} = {keys[key]}" for key in keys if key not in OURS.keys(scenario)]
        work = f"{gradients:,.0f}", f"{megabytes:,.1f}"
        row(label, percent(scores), lead(scores, study.scores(best)), *work, ", ".join(chosen))
    scores = study.scores(best, averaged=True)
    label = f"{best['strategy.name']} with our moving average"
    row(label, percent(scores), lead(scores, study.scores(best)), "", "", "")


def take_apart(study, name, scenario):
    header(name, "Test accuracy", "Least test loss", "Last test loss")
    for label, change in PARTS.items():
        keys = OURS.keys(scenario) | change
        runs = [study.metrics(keys, seed) for seed in SEEDS]
        curves = [[line["test_loss"] for line in run if "test_loss" in line] for run in runs]
        losses = [mean(seeds) for seeds in zip(*filter(None, curves), strict=True)]
        row(label, percent(study.scores(keys)), min(losses), losses[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--imdb", help="a folder with train.csv and test.csv, of text and label")
    parser.add_argument("--mnist", help="a folder with the four IDX files; default: download them")
    parser.add_argument("--parts", action="store_true", help="leave out each part in turn")
    parser.add_argument("--more-bytes", action="store_true", help="add SCAFFOLD with all rounds")
    parser.add_argument("--only", default="", help="the settings whose name contains this")
    parser.add_argument("--out", type=Path, default=Path("runs/admm-study"))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # of the many runs that are meant to diverge

    if arguments.parts:
        report, settings = take_apart, development_settings(arguments.mnist)
    else:
        report = partial(compare, more_bytes=arguments.more_bytes)
        settings = held_out_settings(arguments.imdb)
    study = Study(arguments.out)
    for name, scenario in settings.items():
        if arguments.only in name:
            report(study, name, scenario)


if __name__ == "__main__":
    main()
