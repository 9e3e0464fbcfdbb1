"""Seconds of a private run under each accountant, with an epsilon for every round."""

import tempfile
import time
from itertools import product

import dp_accounting  # noqa: F401 (imported before the clock starts)

import fedsim

SETTINGS = {"partition.clients": 100, "server.clients_per_round": 10, "server.sampling": "poisson"}
SETTINGS |= {"privacy.clip_norm": 0.1}
CASES = [
    (50, "noise_multiplier", 1),
    (1000, "noise_multiplier", 0.3),
    (1000, "noise_multiplier", 1),
    (1000, "noise_multiplier", 10),
    (10_000, "noise_multiplier", 1),
    (50, "epsilon", 8),
    (1000, "epsilon", 1),
]


def measure(keys):
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        summary = fedsim.run({}, overrides=SETTINGS | keys, out=out, quiet=True).summary
        return time.perf_counter() - started, summary


measure({"rounds": 1, "privacy.noise_multiplier": 1})  # loads the libraries
print("| Rounds | Given | Accountant | Epsilon | Seconds |")
print("|---|---|---|---|---|")
for (rounds, given, value), accountant in product(CASES, ("rdp", "pld")):
    keys = {"rounds": rounds, f"privacy.{given}": value, "privacy.accountant": accountant}
    seconds, summary = measure(keys)
    figures = f"{summary['epsilon']:.4f} | {seconds:.2f}"
    print(f"| {rounds:,} | {given} = {value} | {accountant} | {figures} |", flush=True)
