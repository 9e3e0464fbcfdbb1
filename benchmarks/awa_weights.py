"""Do the layer weights of the approximate and weighted attack help, and does tuning find them?

    python benchmarks/awa_weights.py FOLDER [--depth 8|18] [--clients N] [--trials N]

FOLDER holds train/CLASS/*.jpg of CIFAR-10. Each client takes one step on four images with an
untrained ResNet, whose BatchNorm layers train or are frozen. Labels are known. The weights are
tuned three times with the same budget: by each criterion of `awa`, and by the true PSNR, which no
attacker has. Every choice is then run for longer from a new start, so that a lucky trial gains
nothing.
"""

import argparse
import tempfile
from functools import cache
from pathlib import Path
from statistics import median

import torch
from fedsim.attacks.cases import recorded_case
from fedsim.attacks.layer_weights import Weighting, tune
from fedsim.attacks.methods.awa import AWA
from fedsim.attacks.scoring import score_inputs
from fedsim.attacks.search import Search
from torch import nn

import fedsim
from fedsim.data.spec import DataSpec
from fedsim.models.resnet import ResNet

PRIOR = 0.08


def resnet(depth, frozen):
    torch.manual_seed(0)
    spec = DataSpec(kind="image", input_shape=(3, 32, 32), classes=tuple("0123456789"))
    model = ResNet(depth=depth).build(spec)
    for layer in model.modules():
        if frozen and isinstance(layer, nn.BatchNorm2d):
            layer.eval()
    return model


def record(data, model, clients, out):
    scenario = {
        "rounds": 1,
        "data": {"name": "folder", "path": data, "train_size": 4 * clients},
        "partition": {"clients": clients},
        "client": {"batch_size": 4, "lr": 0.001},
        "record": {"truth": True},
    }
    return fedsim.run(scenario, model=model, out=out, quiet=True).folder


def compare(case, arguments):
    """The PSNR of each way to choose the weights."""
    search = Search(case.view, case.labels, torch.Generator().manual_seed(0))
    trial_start, final_start = (search.initial_guess(0.25) for _ in range(2))
    method = AWA(total_variation=PRIOR)

    def psnr(guess):
        return score_inputs(guess.inputs.cpu(), case.truth.inputs, images=True)["psnr"]

    def trial(weighting):
        return method.attack(search, trial_start, weighting, arguments.trial_iterations, keep=False)

    @cache
    def final(weighting, method=method):
        return psnr(method.attack(search, final_start, weighting, arguments.iterations, keep=False))

    def tuned(cost):
        return final(tune(cost, arguments.trials, seed=0))

    def by(criterion):
        search.generator.manual_seed(1)
        tuner = AWA(total_variation=PRIOR, criterion=criterion)
        return tuned(tuner.cost(search, trial_start, arguments.trial_iterations))

    return {
        "unweighted, no prior": final(Weighting(), AWA()),
        "unweighted": final(Weighting()),
        "tuned by distance": by("distance"),
        "tuned by rehearsal": by("rehearsal"),
        "best by true PSNR": tuned(lambda weighting: -psnr(trial(weighting))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--clients", type=int, default=5)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--trial-iterations", type=int, default=120)
    parser.add_argument("--iterations", type=int, default=400)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        models = {
            "training": resnet(arguments.depth, False),
            "frozen": resnet(arguments.depth, True),
        }
        cases = {}
        for mode, model in models.items():
            run = record(arguments.data, model, arguments.clients, Path(root, mode))
            cases[mode] = [
                recorded_case(run, 1, client, {"model": model})
                for client in range(arguments.clients)
            ]
    print(
        "| BatchNorm | Weights | Median PSNR | Median gain | Each client |\n|---|---|---|---|---|"
    )
    for mode, clients in cases.items():
        results = [compare(case, arguments) for case in clients]
        for name in results[0]:
            scores = [result[name] for result in results]
            gain = median(result[name] - result["unweighted"] for result in results)
            each = ", ".join(f"{score:.1f}" for score in scores)
            print(f"| {mode} | {name} | {median(scores):.1f} | {gain:+.1f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
