"""Time and memory against the population, the rounds and the runtime."""

from timing import fedsim_run, header, row

header("Clients", "Strategy", "Seconds a round", "GB at round 100", "GB at round 450", "Peak GB")
for strategy in ("fedavg", "scaffold"):
    for clients in (10_000, 1_000_000):
        keys = {"data.name": "synthetic", "data.samples": 5 * clients + 1000, "rounds": 501}
        keys |= {"data.test_fraction": 1000 / keys["data.samples"], "model.name": "linear"}
        keys |= {"partition.kind": "iid", "partition.clients": clients, "client.lr": 0.01}
        keys |= {"server.clients_per_round": 1000, "strategy.name": strategy, "client.epochs": 1}
        run = fedsim_run("demo", keys)
        used = [
            min(run.memory, key=lambda m, r=r: abs(m[0] - run.moments[r]))[1] for r in (99, 450)
        ]
        row(f"{clients:,}", strategy, run.seconds(), *used, run.peak)

header("Runtime", "Seconds to the end of round 1", "Seconds a round of the demo")
for kind in ("local", "ray", "processes"):
    run = fedsim_run("demo", {"rounds": 15, "runtime.kind": kind, "runtime.workers": 2})
    row(kind, run.moments[0], run.seconds())
