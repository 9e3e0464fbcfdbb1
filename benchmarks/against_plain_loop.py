"""Seconds a round of FedAvg on Fashion-MNIST: `fedsim run` against a plain PyTorch loop.

    python benchmarks/against_plain_loop.py --data FOLDER [--workloads mlp] [--backends auto]

Each contender runs in a process of its own, so that its peak memory is its own. Neither evaluates
before the last round, which is left out of the timing with the first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# name: (model, clients, clients a round, batch size, rounds)
WORKLOADS = {
    "logreg": ("linear", 10_000, 1000, 6, 30),
    "mlp": ("mlp", 1000, 100, 10, 50),
    "lenet": ("lenet", 1000, 100, 10, 12),
    "cnn": ("cnn", 100, 10, 50, 7),
}
LEARNING_RATE = 0.05


def plain_loop(workload, data_path):
    """FedAvg as a careful researcher writes it: data in memory, one model reused, no loader."""
    import torch

    from fedsim.data.dataset import load_dataset
    from fedsim.data.source import Wanted
    from fedsim.data.sources.mnist import FashionMnist
    from fedsim.scenario.sections import MODEL

    name, clients, cohort, batch_size, rounds = WORKLOADS[workload]
    data = load_dataset(FashionMnist(path=data_path), Wanted())
    inputs, labels = data.spec.prepare(data.train, torch.float32).tensors
    torch.manual_seed(0)
    model = MODEL.resolve(name)().build(data.spec)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=LEARNING_RATE)
    shares = torch.randperm(len(inputs)).view(clients, -1)
    server = [parameter.detach().clone() for parameter in parameters]
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        total = [torch.zeros_like(weight) for weight in server]
        for client in torch.randperm(clients)[:cohort]:
            with torch.no_grad():
                for parameter, weight in zip(parameters, server, strict=True):
                    parameter.copy_(weight)
            own = shares[client]
            for batch in own[torch.randperm(len(own))].split(batch_size):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
                optimizer.step()
            for running, parameter in zip(total, parameters, strict=True):
                running.add_(parameter.detach(), alpha=1 / cohort)
        server = total
        seconds.append(time.perf_counter() - started)
    inputs, labels = data.spec.prepare(data.held_out["test"], torch.float32).tensors
    with torch.no_grad():
        for parameter, weight in zip(parameters, server, strict=True):
            parameter.copy_(weight)
        predicted = torch.cat([model(part).argmax(dim=1) for part in inputs.split(500)])
    return {"seconds": seconds, "accuracy": (predicted == labels).float().mean().item()}


def measured(command):
    """A command's standard output, and its peak memory in GB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(errors.read())
        return output.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def run_plain(workload, data_path):
    data = ["--data", data_path] if data_path else []
    output, memory = measured([sys.executable, __file__, "--plain", workload, *data])
    return {**json.loads(output), "memory": memory}


def run_fedsim(workload, data_path, backend):
    name, clients, cohort, batch_size, rounds = WORKLOADS[workload]
    settings = {
        "rounds": rounds,
        "data.path": data_path or "",
        "model.name": name,
        "partition.clients": clients,
        "server.clients_per_round": cohort,
        "server.evaluate_every": 0,
        "client.batch_size": batch_size,
        "client.lr": LEARNING_RATE,
        "runtime.backend": backend,
    }
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fedsim", "run", "fashion-mlp", "--out", out]
        _, memory = measured(command + [f"--set={key}={value}" for key, value in settings.items()])
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    seconds = [row["seconds"] for row in rows]
    return {"seconds": seconds, "accuracy": rows[-1]["test_accuracy"], "memory": memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="the folder with Fashion-MNIST; default: download it")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--backends", nargs="+", default=["auto"])
    parser.add_argument("--plain", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.plain:
        print(json.dumps(plain_loop(options.plain, options.data)))
        return
    print("| Workload | Contender | Seconds a round | Speed-up | Accuracy | Peak GB |")
    print("|---|---|---|---|---|---|")
    for workload in options.workloads:
        results = {"plain loop": run_plain(workload, options.data)}
        for backend in options.backends:
            results[f"fedsim, {backend}"] = run_fedsim(workload, options.data, backend)
        times = {name: statistics.median(r["seconds"][1:-1]) for name, r in results.items()}
        for name, result in results.items():
            print(
                f"| {workload} | {name} | {times[name]:.4f} | "
                f"{times['plain loop'] / times[name]:.1f} | {result['accuracy']:.3f} | "
                f"{result['memory']:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
