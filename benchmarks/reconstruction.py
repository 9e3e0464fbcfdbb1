"""Reconstruction quality through real recorded runs, as medians over clients.

    python benchmarks/reconstruction.py SUITE [--cifar FOLDER] [--clients N] [--seed N]

FOLDER holds train/CLASS/*.jpg of CIFAR-10, for all suites but mlp and lenet, which train
on Fashion-MNIST. Attacks run side by side, each on one thread.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from statistics import median

AUTO = {"auto": {}}
KNOWN = {"labels": "known"}
MOMENTUM = {"client.momentum": 0.9, "client.batch_size": 8}
FLOWER = f"{Path(__file__).with_name('rivals') / 'zoo.py'}:flower_quickstart"


@dataclass
class Case:
    name: str
    images: int
    scenario: dict
    attacks: dict = field(default_factory=lambda: AUTO)
    """Each attack's arguments, by its name in the table."""
    frozen_depth: int | None = None
    """In place of [model], a ResNet whose BatchNorm statistics are frozen."""


def trained(model, rounds=20, **keys):
    """Twenty clients, by default on Fashion-MNIST, recorded in the last round."""
    scenario = {"rounds": rounds, "data.name": "fashion-mnist", "model.name": model}
    return scenario | {"partition.clients": 20, "client.lr": 0.05, "client.batch_size": 10} | keys


def untrained(model, epochs, batch_size, lr=0.001, **keys):
    """One round on CIFAR-10."""
    client = {"client.epochs": epochs, "client.batch_size": batch_size, "client.lr": lr}
    return {"rounds": 1, "data.name": "folder", "model.name": model} | client | keys


def rival(method, **options):
    return KNOWN | {"method": method, "options": options}


RIVALS = {
    "auto": rival("auto", iterations=300),
    "awa": rival("awa", iterations=300),
    "awa, plain": rival("awa", plain=True, iterations=300, trials=0),
    "sme": rival("sme", iterations=300),
    "inverting-gradients": rival("inverting-gradients", iterations=300),
}
WEIGHTS = {
    "equal": rival("awa", iterations=300),
    "tuned": rival("awa", iterations=300, trials=12),
    "plain, equal": rival("awa", plain=True, iterations=300, trials=0),
    "plain, tuned": rival("awa", plain=True, iterations=300, trials=12),
}
SUITES = {
    "mlp": [
        Case("FedAvg", 30, trained("mlp")),
        Case("FedADMM-InSa", 30, trained("mlp", **{"strategy.name": "fedadmm-insa"})),
    ],
    "lenet": [
        Case("round 20", 8, trained("lenet")),
        Case("momentum", 16, trained("lenet", **MOMENTUM)),
    ],
    "flower": [Case("momentum", 32, trained(FLOWER, **MOMENTUM, **{"data.name": "folder"}))],
    "resnet-8": [Case("BatchNorm training", 1, untrained("resnet", 1, 1, **{"model.depth": 8}))],
    "resnet-18": [Case("BatchNorm frozen", 4, untrained("resnet", 2, 2), frozen_depth=18)],
    "rivals": [
        Case("4 images, 2 epochs of 2 batches", 4, untrained("cnn", 2, 2), RIVALS),
        Case("10 images, 10 epochs of 2 batches", 10, untrained("cnn", 10, 5, lr=0.01), RIVALS),
        Case("50 images, 20 epochs of 5 batches", 50, untrained("cnn", 20, 10, lr=0.01), RIVALS),
    ],
    "weights": [
        Case("cnn, 2 epochs of 2 batches", 4, untrained("cnn", 2, 2), WEIGHTS),
        Case("ResNet-8, 4 images", 4, untrained("resnet", 1, 4, **{"model.depth": 8}), WEIGHTS),
    ],
}


def live_model(case):
    import torch

    from fedsim.data.spec import DataSpec
    from fedsim.models.resnet import ResNet

    if not case.frozen_depth:
        return {}
    torch.manual_seed(0)
    spec = DataSpec(kind="image", input_shape=(3, 32, 32), classes=tuple("0123456789"))
    model = ResNet(depth=case.frozen_depth).build(spec)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eval()
    return {"model": model}


def record(case, arguments, out):
    import fedsim

    keys = {"seed": arguments.seed, "partition.clients": arguments.clients} | case.scenario
    keys |= {"data.path": arguments.cifar} if keys["data.name"] == "folder" else {}
    keys |= {
        "data.train_size": case.images * keys["partition.clients"],
        "server.evaluate_every": keys["rounds"],
        "record": {"rounds": [keys["rounds"]], "most_clients": arguments.clients, "truth": True},
    }
    return fedsim.run({}, overrides=keys, out=out, quiet=True, **live_model(case)).folder


def attack(case, folder, client, arguments):
    from fedsim.attacks import attack

    with tempfile.TemporaryDirectory() as out:
        return attack(folder, client=client, out=out, quiet=True, **arguments, **live_model(case))


COLUMNS = {
    "PSNR": lambda r: r["psnr_capped"],
    "Blind guess": lambda r: r["blind_scores"]["psnr_capped"],
    "Gain": lambda r: r["psnr_capped"] - r["blind_scores"]["psnr_capped"],
    "Recovered": lambda r: r["recovered"],
    "Exact": lambda r: r["exact"],
    "Labels": lambda r: r["label_accuracy"],
    "Iterations": lambda r: r["evaluations"],
    "Seconds": lambda r: r["seconds"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--cifar")
    parser.add_argument("--clients", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--attacks", nargs="+", help="some of a suite's; default: all")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"| Case | Attack | {' | '.join(COLUMNS)} | Each client's PSNR |")
    print("|---" * (len(COLUMNS) + 3) + "|")
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(arguments.workers, mp_context=get_context("spawn")) as pool,
    ):
        for number, case in enumerate(SUITES[arguments.suite]):
            run = pool.submit(record, case, arguments, Path(root, str(number))).result()
            for name, how in case.attacks.items():
                if arguments.attacks and name not in arguments.attacks:
                    continue
                jobs = [pool.submit(attack, case, run, c, how) for c in range(arguments.clients)]
                results = [job.result() for job in jobs]
                cells = [f"{median(map(column, results)):.4g}" for column in COLUMNS.values()]
                each = ", ".join(f"{result['psnr_capped']:.1f}" for result in results)
                print(f"| {case.name} | {name} | {' | '.join(cells)} | {each} |", flush=True)


if __name__ == "__main__":
    main()
