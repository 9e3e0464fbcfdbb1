"""The seconds of a simulated round, with and without secure aggregation."""

from timing import fedsim_run, header, row

header("Clients", "Plain", "Secure")
for clients in (10, 100):
    keys = {"rounds": 5, "server.evaluate_every": 0, "partition.clients": clients}
    keys |= {"data.train_size": 60 * clients, "server.clients_per_round": clients}
    keys |= {"partition.kind": "iid", "client.epochs": 1}
    runs = [
        fedsim_run("fashion-mlp", keys | {"server.secure_aggregation": on}) for on in (False, True)
    ]
    row(clients, *(min(r["seconds"] for r in run.metrics[1:-1]) for run in runs))
