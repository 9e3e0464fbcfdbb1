"""Seconds a round and peak memory of interacting SGD, as a ring grows."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from against_plain_loop import measured

SETTINGS = {
    "rounds": 12,
    "data.dimension": 1000,
    "strategy.topology": "ring",
    "server.evaluate_models": 0,
}

print("| Clients | Seconds a round | Peak GB |\n|---|---|---|")
for clients in (1000, 4000, 16_000):
    with tempfile.TemporaryDirectory() as out:
        keys = [f"--set={k}={v}" for k, v in (SETTINGS | {"partition.clients": clients}).items()]
        _, memory = measured(
            [sys.executable, "-m", "fedsim", "run", "isgd-spread", "--out", out, *keys]
        )
        rows = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        seconds = statistics.median(row["seconds"] for row in rows)
    print(f"| {clients:,} | {seconds:.3f} | {memory:.2f} |", flush=True)
