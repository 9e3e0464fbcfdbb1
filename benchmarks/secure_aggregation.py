"""The seconds of a simulated round, with and without secure aggregation."""

from timing import fedsim_run, header, row

header("Clients", "Plain", "Secure", "Secure, a tenth dropping out")
for clients in (10, 100):
    keys = {"rounds": 5, "server.evaluate_every": 0, "partition.clients": clients}
    keys |= {"data.train_size": 60 * clients, "server.clients_per_round": clients}
    keys |= {"partition.kind": "iid", "client.epochs": 1}
    secure = {"server.secure_aggregation": True}
    late = {"devices.speed": [55, 105], "server.deadline": 1.1, "devices.upload": 100}
    ways = {}, secure, secure | late
    runs = [fedsim_run("fashion-mlp", keys | way) for way in ways]
    row(clients, *(min(r["seconds"] for r in run.metrics[1:-1]) for run in runs))
    print("late:", [len(r.get("dropped", {}).get("late", [])) for r in runs[-1].metrics])
