"""The example app in Flower's simulator, with an actor on each core: python THIS APP CLIENTS

`run_simulation` gives apps no configuration, so wrappers do. `flwr run` would add a SuperLink.
"""

import sys
import time
import tomllib
from pathlib import Path

from digits_app import client_app, server_app, task
from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation

CONFIG = tomllib.loads(Path(sys.argv[1], "pyproject.toml").read_text())["tool"]["flwr"]["app"][
    "config"
]
CLIENTS = int(sys.argv[2])
client, server, evaluate, accuracies = ClientApp(), ServerApp(), task.evaluate, []


def configured(context):
    return Context(context.run_id, context.node_id, context.node_config, context.state, CONFIG)


def announced(net):
    metrics = evaluate(net)
    if accuracies:
        print("round done", file=sys.stderr, flush=True)
    accuracies.append(metrics["accuracy"])
    return metrics


@client.train()
def train(message, context):
    return client_app.app(message, configured(context))


@server.main()
def main(grid, context):
    while len(list(grid.get_node_ids())) < CLIENTS:
        time.sleep(0.1)
    task.evaluate = announced
    server_app.app(grid, configured(context))
    print("test accuracy", accuracies[-1])


backend = {
    "client_resources": {"num_cpus": 1, "num_gpus": 0},
    "init_args": {"address": "local", "include_dashboard": False},
}
run_simulation(server, client, CLIENTS, backend_config=backend)
