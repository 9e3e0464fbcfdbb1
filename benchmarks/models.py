"""Seconds a round for many kinds of model: fedsim, a plain loop, and that loop under torch.compile.

python benchmarks/models.py [--workloads NAME...] [--turns N] [--without-compile]
"""

import argparse
import os
import re
import sys
import tempfile
from functools import partial

import torch
from compare import RIVALS, exported, fedsim
from limit import sgemm_rates
from rivals.workloads import WORKLOADS, random_samples
from rivals.zoo import network
from timing import header, in_turns, row, timed
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

MODELS = [name for name, workload in WORKLOADS.items() if workload.shape is not None]
SECONDS_A_RUN = 2


def operations(name):
    """Those of a round's matrix products."""
    workload, (inputs, _) = WORKLOADS[name], random_samples(name)["test"]
    with (
        sdpa_kernel(SDPBackend.MATH),  # the counter cannot see into fused operators
        torch.backends.mkldnn.flags(enabled=False),
        FlopCounterMode(display=False) as counter,
    ):
        network(workload.model)(inputs[:2]).sum().backward()
    return (
        counter.get_total_flops() / 2 * workload.shape.samples * workload.cohort / workload.clients
    )


def compare(options, name, folder, rate):
    workload, loop = WORKLOADS[name], [sys.executable, RIVALS / "plain_loop.py", name, folder]
    first = fedsim(options, workload, 4)
    rounds = 4 + int(SECONDS_A_RUN / first.seconds(without_last=True))
    contenders = {
        "fedsim": partial(fedsim, options, workload, rounds),
        "loop": partial(timed, loop),
    }
    runs = in_turns(contenders, options.turns)
    ours, plain = (min(run.seconds(without_last=True) for run in own) for own in runs.values())
    cells = [name, re.search(r"(\w+) on cpu", first.log)[1], runs["fedsim"][0].moments[0], ours]
    cells += [ours * rate / operations(name), plain, plain / ours]
    if not options.without_compile:
        compiled = timed(loop, os.environ | {"BENCHMARK_COMPILE": "1"})
        cells += [compiled.seconds(), compiled.seconds() / ours]
    row(*cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--turns", type=int, default=3, help="each figure is the best of so many")
    parser.add_argument("--without-compile", action="store_true", help="it needs a C++ compiler")
    options = parser.parse_known_args()[0]
    rate = max(sgemm_rates(os.environ).values())
    print(f"The best BLAS reaches {rate / 1e9:.0f} GFLOP/s.")
    ours = ["Back end", "Round 1 ends after", "fedsim", "Times the limit"]
    compiled = [] if options.without_compile else ["torch.compile", "Ratio"]
    header("Model", *ours, "Plain loop", "Ratio", *compiled)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            compare(options, name, exported(name, folder), rate)


if __name__ == "__main__":
    main()
