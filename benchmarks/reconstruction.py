"""Reconstruction quality on CIFAR-10 images and untrained networks, through real recorded runs.

    python benchmarks/reconstruction.py FOLDER [--suite auto|ten|awa|noise|resnet] [--sets N]

FOLDER holds train/CLASS/*.jpg. Each set of images is one client's random share, so classes may
repeat. Attacks run side by side, each on one thread.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

# Images, epochs, batches an epoch, rate.
FOUR = [(4, 1, 1, 0.001), (4, 4, 1, 0.001), (4, 1, 4, 0.001), (4, 2, 2, 0.001)]
TEN = (10, 10, 2, 0.01)

# A suite: its cases, its scenario keys, and each contender's method, labels and options.
SUITES = {
    "auto": (
        FOUR,
        {},
        {"labels known": ("auto", "known", {}), "labels inferred": ("auto", "infer", {})},
    ),
    "ten": ([TEN], {}, {"labels known": ("auto", "known", {})}),
    "awa": (
        FOUR[3:],
        {},
        {
            "awa, 8 x 40 + 200": ("awa", "known", {"iterations": 200}),
            "replay, 200": ("awa", "known", {"iterations": 200, "trials": 0}),
            "replay, 520": ("awa", "known", {"iterations": 520, "trials": 0}),
            "sme, 520": ("sme", "known", {"iterations": 520}),
        },
    ),
    "noise": (
        FOUR[3:],
        {"privacy.noise_at": "client", "privacy.noise_multiplier": 0.1},
        {
            method: (method, "known", {"iterations": 150})
            for method in ("auto", "awa", "sme", "inverting-gradients", "dlg")
        },
    ),
    "resnet": (
        FOUR[:1],
        {"model.name": "resnet", "model.depth": 18},
        {
            "auto, 200": ("auto", "known", {"iterations": 200}),
            "awa, 8 x 15 + 80": ("awa", "known", {"iterations": 80, "trial_share": 0.1875}),
        },
    ),
}


def record(data, case, sets, keys, out):
    import fedsim

    images, epochs, batches, lr = case
    scenario = {
        "rounds": 1,
        "data": {"name": "folder", "path": data, "train_size": images * sets},
        "partition": {"clients": sets},
        "model": {"name": "cnn"},
        "client": {"epochs": epochs, "batch_size": images // batches, "lr": lr},
        "record": {"truth": True},
    }
    return fedsim.run(scenario, overrides=keys, out=out, quiet=True).folder


def attack(folder, client, method, labels, options):
    from fedsim.attacks import attack

    with tempfile.TemporaryDirectory() as out:
        arguments = {"method": method, "labels": labels, "options": options, "out": out}
        return attack(folder, client=client, quiet=True, **arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--suite", choices=SUITES, default="auto")
    parser.add_argument("--sets", type=int, default=5)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    cases, keys, contenders = SUITES[arguments.suite]
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| N, E, B, rate | Attack | PSNR | Worst set | SSIM | Labels | Blind guess | Seconds |")
    print("|---|---|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(arguments.workers, mp_context=get_context("spawn")) as pool,
    ):
        runs = [
            pool.submit(record, arguments.data, case, arguments.sets, keys, Path(root, str(number)))
            for number, case in enumerate(cases)
        ]
        jobs = {
            (case, name): [
                pool.submit(attack, run.result(), c, *how) for c in range(arguments.sets)
            ]
            for case, run in zip(cases, runs, strict=True)
            for name, how in contenders.items()
        }
        for (case, name), futures in jobs.items():
            results = [future.result() for future in futures]
            psnr, ssim, labels, seconds = (
                [result[key] for result in results]
                for key in ("psnr", "ssim", "label_accuracy", "seconds")
            )
            blind = fmean(result["blind_guess"]["psnr"] for result in results)
            print(
                f"| {', '.join(map(str, case))} | {name} | {fmean(psnr):.1f} | {min(psnr):.1f} | "
                f"{fmean(ssim):.2f} | {fmean(labels):.0%} | {blind:.1f} | {fmean(seconds):.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
