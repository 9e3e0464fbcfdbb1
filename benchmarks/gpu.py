"""Seconds a round on a GPU: fedsim, a plain loop and pfl-research.

python benchmarks/gpu.py [--data FOLDER] [--pfl PYTHON] [--workloads NAME...]
"""

import argparse
import os
import re
import sys
import tempfile

import torch
from compare import RIVALS, export, exported, fedsim
from rivals.workloads import WORKLOADS
from timing import header, row, timed

ROUNDS = 30


def compare(options, name, folder):
    run = fedsim(options, WORKLOADS[name], ROUNDS, **{"runtime.device": "cuda"})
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
