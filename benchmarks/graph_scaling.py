"""Seconds and peak memory of interacting SGD, as a ring and the complete graph grow."""

import sys
import tempfile
from itertools import product

from timing import timed

SETTINGS = {"rounds": 12, "data.dimension": 1000, "server.evaluate_models": 0}

print("| Graph | Clients | Seconds to round 1 | Seconds a round | Peak GB |\n|---|---|---|---|---|")
for topology, clients in product(("ring", "complete"), (1000, 4000, 16_000)):
    keys = SETTINGS | {"strategy.topology": topology, "partition.clients": clients}
    sets = [f"--set={key}={value}" for key, value in keys.items()]
    with tempfile.TemporaryDirectory() as out:
        run = timed([sys.executable, "-m", "fedsim", "run", "isgd-spread", "--out", out, *sets])
    figures = f"{run.moments[0]:.1f} | {run.seconds(without_last=True):.3f} | {run.peak:.2f}"
    print(f"| {topology} | {clients:,} | {figures} |", flush=True)
