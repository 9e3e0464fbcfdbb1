"""Seconds and peak memory of interacting SGD, as a ring and the complete graph grow."""

from itertools import product

from timing import fedsim_run, header, row

SETTINGS = {"rounds": 12, "data.dimension": 1000, "server.evaluate_models": 0}

header("Graph", "Clients", "Seconds to round 1", "Seconds a round", "Peak GB")
for topology, clients in product(("ring", "complete"), (1000, 4000, 16_000)):
    keys = SETTINGS | {"strategy.topology": topology, "partition.clients": clients}
    run = fedsim_run("isgd-spread", keys)
    row(topology, f"{clients:,}", run.moments[0], run.seconds(without_last=True), run.peak)
