"""Seconds to find a game's thresholds, its recommended equilibrium and that one's Nash gap."""

import time

import numpy as np
import scipy.optimize  # noqa: F401 (imported before the clock starts)
from fedsim.games import Game

print("| Clients | Seconds |\n|---|---|")
for clients in (10_000, 100_000, 1_000_000):
    random = np.random.default_rng(0)
    columns = random.integers(1, 100, clients), random.uniform(1, 2, clients)
    most = random.uniform(20, 30, clients)
    started = time.perf_counter()
    game = Game(*columns, 1, most)
    found = game.solve(game.thresholds.jump * 1.0001)
    game.nash_gap(found.efforts, found.reward)
    print(f"| {clients:,} | {time.perf_counter() - started:.3f} |")
