"""What the default attacks read of tables and texts, through real recorded runs.

    python benchmarks/rows_and_texts.py rows|lying PATH/actg320.csv
    python benchmarks/rows_and_texts.py lora|language-model PATH/imdb

The attacks were tuned on clients 0 and 1 of seed 0. The table is that of the ACTG 320 trial.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
import transformers
from fedsim.attacks import attack, infer_membership, plant
from timing import header, row
from torch import nn

import fedsim

HOSPITALS = {
    "rounds": 20,
    "data": {"name": "table", "target": "censor", "test_fraction": 0.45, "train_size": 600},
    "partition": {"clients": 12},
    "client": {"optimizer": "adam", "lr": 0.001, "epochs": 3, "batch_size": 16},
}
REVIEWS = {
    "rounds": 3,
    "data": {"name": "imdb", "length": 32, "train_size": 28, "test_size": 400},
    "partition": {"clients": 7},
    "model": {"name": "hf:distilbert/distilgpt2", "task": "language-model"},
    "server": {"evaluate_every": 3},
}
ADAMW = {"client.optimizer": "adamw", "client.lr": 0.0005}


def hospital(width=256):
    torch.manual_seed(0)
    layers = nn.Linear(22, width), nn.ReLU(), nn.Dropout(0.2)
    layers += nn.Linear(width, width // 2), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(width // 2, 2))


def recorded(scenario, keys, options, rounds, **live):
    record = {"rounds": list(rounds), "clients": options.clients, "truth": True}
    keys = {"seed": options.seed, "data.path": options.path, "record": record} | keys
    out = tempfile.mkdtemp(dir=options.folder)
    return fedsim.run(scenario, overrides=keys, out=out, quiet=True, **live).folder


def total(results, *path):
    for key in path:
        results = [result[key] for result in results]
    return sum(results)


def rows(options):
    folder = recorded(HOSPITALS, {}, options, range(1, 21), model=hospital())
    header("Rounds", "Whole rows", "Blind", "Rare class", "Sure and right", "AUC; rare", "Seconds")
    for rounds in ("20", "1-20"):
        how = {"rounds": rounds, "model": hospital(), "quiet": True}
        results = [attack(folder, client=client, **how) for client in options.clients]
        rare = [min(r["by_class"].values(), key=lambda own: own["samples"]) for r in results]
        test = infer_membership(folder, **how)
        rarest = min(test["each_class"].values(), key=lambda own: own["members"])
        row(
            rounds,
            f"{total(results, 'recovered')} of {total(results, 'settings', 'samples')}",
            str(total(results, "blind_scores", "recovered")),
            f"{total(rare, 'recovered')} of {total(rare, 'samples')}",
            f"{total(results, 'sure_and_recovered')} of {sum(len(r['sure']) for r in results)}",
            f"{test['auc']:.2f}; {rarest['auc']:.2f}",
            total(results, "seconds") / len(results),
        )


def lying(options):
    header("Optimiser", "Noise", "Rows read", "Blind", "Right claims", "Refused by devices")
    optimisers = {"Adam": {}, "SGD": {"client.optimizer": "sgd", "client.lr": 0.05}}
    for name, noise in product(optimisers, (None, 1e-6, 1e-5, 1e-4, 1e-3)):
        keys = {"server.secure_aggregation": True} | optimisers[name]
        if noise is not None:
            keys["privacy"] = {"noise_at": "client", "noise_multiplier": noise, "noise_seed": 0}
        folder = recorded(HOSPITALS, keys, options, [20], model=hospital())
        result = plant(folder, model=hospital(), seed=options.seed, quiet=True)
        row(
            name,
            "No defence" if noise is None else f"{noise:g}",
            f"{result['recovered']} of {result['samples']}",
            str(result["blind_scores"]["recovered"]),
            f"{result['right_claims']} of {result['claims']}",
            result["refused_by_devices"],
        )


def texts(options, cases, rounds, *order):
    scores = "word_recall", "word_precision", *order
    header("Case", *scores, *(f"blind {name}" for name in scores), "Seconds")
    for name, keys in cases.items():
        folder = recorded(REVIEWS, keys, options, rounds)
        results = [attack(folder, rounds="all", client=c, quiet=True) for c in options.clients]
        blind = [result["blind_scores"] for result in results]
        means = [fmean(own.get(s, 0) for own in each) for each in (results, blind) for s in scores]
        row(name, *means, total(results, "seconds") / len(results))


def lora(options):
    keys = ADAMW | {"model.lora": {"rank": 8, "alpha": 16}, "client.batch_size": 4}
    texts(options, {"Round 3": keys}, [3])
    texts(options, {"Rounds 1 to 3": keys}, [1, 2, 3])


def language_model(options):
    keys = {"rounds": 1, "data.train_size": 56, "client.batch_size": 8, "client.lr": 0.01}
    name, steady = "distilbert/distilgpt2", Path(options.folder, "without-dropout")
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    transformers.AutoModelForCausalLM.from_pretrained(name, **rates).save_pretrained(steady)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(steady)
    cases = {"SGD, no dropout": keys | {"model.name": f"hf:{steady}"}, "SGD": keys}
    texts(options, cases | {"AdamW": keys | ADAMW}, [1], "rouge_1", "rouge_2")


def main():
    suites = {"rows": rows, "lying": lying, "lora": lora, "language-model": language_model}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=suites)
    parser.add_argument("path", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[2, 3, 4, 5, 6])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as options.folder:
        suites[options.suite](options)


if __name__ == "__main__":
    main()
