"""Flower's own simulator and FedAvg, with an actor on each core: python THIS WORKLOAD FOLDER"""

import sys

import flower_client
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from workloads import WORKLOADS, report_accuracy, round_done
from zoo import network

name, folder = sys.argv[1:]
workload, server = WORKLOADS[name], ServerApp()


@server.main()
def main(grid, context):
    torch.manual_seed(0)
    model = network(workload.model)
    strategy = FedAvg(
        fraction_train=workload.cohort / workload.clients,
        fraction_evaluate=0,
        min_train_nodes=workload.cohort,
        min_available_nodes=workload.clients,
    )
    result = strategy.start(
        grid,
        ArrayRecord(model.state_dict()),
        workload.rounds,
        train_config=ConfigRecord({"workload": name, "folder": folder}),
        evaluate_fn=lambda round, _: round_done() if round else None,
    )
    model.load_state_dict(result.arrays.to_torch_state_dict())
    report_accuracy(model, folder)


resources = {"num_cpus": 1, "num_gpus": 0}
backend = {
    "client_resources": resources,
    "init_args": {"address": "local", "include_dashboard": False},
}
run_simulation(server, flower_client.app, workload.clients, backend_config=backend)
