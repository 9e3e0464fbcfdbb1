"""Seconds a round on a GPU: fedsim, a plain loop and pfl-research.

python benchmarks/gpu.py [--data FOLDER] [--pfl PYTHON] [--workloads NAME...]
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from compare import RIVALS, export, fedsim
from rivals.workloads import WORKLOADS, random_samples
from timing import header, row, timed

ROUNDS = 60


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


def compare(options, name, folder):
    workload, keys = WORKLOADS[name], {"runtime.device": "cuda"}
    if workload.shape is not None:
        keys |= {"data.name": f"{RIVALS / 'workloads.py'}:random_samples", "data.workload": name}
    run = fedsim(options, workload, ROUNDS, **keys)
    ours = run.seconds(without_last=True)
    cells = [name, re.search(r"(\w+) on cuda", run.log)[1], run.moments[0], ours]
    rivals = (sys.executable, "plain_loop.py"), (options.pfl, "pfl_research.py")
    for python, script in rivals:
        if python:
            command = [python, RIVALS / script, name, folder]
            seconds = timed(command, os.environ | {"BENCHMARK_DEVICE": "cuda"}).seconds()
            cells += [seconds, seconds / ours]
    row(*cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="the folder with Fashion-MNIST; default: download it")
    parser.add_argument("--pfl", help="the Python of an environment with pfl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no GPU to time.")
        return
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    theirs = ["Plain loop", "Ratio", *["pfl", "Ratio"] * bool(options.pfl)]
    header("Workload", "Back end", "Round 1 ends after", "fedsim", *theirs)
    with tempfile.TemporaryDirectory() as fashion:
        export(options.data, fashion)
        for name in options.workloads:
            compare(options, name, exported(name, fashion))


if __name__ == "__main__":
    main()
