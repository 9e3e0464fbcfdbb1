"""Methods as a careful researcher writes them: data in memory, one model reused, no loader.

python plain_loop.py WORKLOAD FOLDER [METHOD EPOCHS ROUNDS]
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from workloads import (
    DEVICE,
    LEARNING_RATE,
    WORKLOADS,
    batches,
    report_accuracy,
    round_done,
    samples,
    share,
)
from zoo import network


def parameters_to_vector(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


workload, folder = WORKLOADS[sys.argv[1]], sys.argv[2]
method, epochs, rounds = sys.argv[3:] or ("fedavg", 1, workload.rounds)
torch.manual_seed(0)
model = network(workload.model).to(DEVICE)
if os.environ.get("BENCHMARK_CHANNELS_LAST"):
    model.to(memory_format=torch.channels_last)
if os.environ.get("BENCHMARK_COMPILE"):
    model.compile()
parameters = list(model.parameters())
optimizer = torch.optim.SGD(parameters, lr=LEARNING_RATE)
z = parameters_to_vector(parameters).detach()
sizes = np.load(f"{folder}/sizes.npy") if method == "unequal" else None
ends = None if sizes is None else sizes.cumsum()


def data_of(client):
    if sizes is None:
        return share(folder, workload, client)
    return [part[ends[client] - sizes[client] : ends[client]] for part in samples(folder, "train")]


def pieces(flat):
    return [
        v.view_as(p)
        for v, p in zip(flat.split([p.numel() for p in parameters]), parameters, strict=True)
    ]


def train(start, data, linear=None, strength=0, tolerance=None, rho=0):
    """Descend on f(u) + strength/2 |u|^2 + <linear, u>."""
    terms = None if linear is None else pieces(linear)
    with torch.no_grad():
        torch._foreach_copy_(parameters, pieces(start))

    def gradient(inputs, labels):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        for parameter, term in zip(parameters, terms or [], strict=False):
            parameter.grad.add_(term)
            if strength:
                parameter.grad.add_(parameter.detach(), alpha=strength)

    def uphill(batch):
        slopes, weights = [p.grad for p in parameters], [p.data for p in parameters]
        norm = float(torch.stack(torch._foreach_norm(slopes)).norm())
        torch._foreach_add_(weights, slopes, alpha=rho / norm)
        gradient(*batch)
        torch._foreach_sub_(weights, slopes, alpha=rho / norm)

    first = None
    for _ in range(int(epochs)):
        if tolerance is not None:
            gradient(*data)
            residual = torch.stack([p.grad.norm() for p in parameters]).norm()
            first = residual if first is None else first
            if residual <= tolerance * first:
                break
        for batch in batches(*data, workload.batch_size):
            gradient(*batch)
            if rho:
                uphill(batch)
            optimizer.step()
    return parameters_to_vector(parameters).detach()


def fedavg(cohort, rho=0):
    total, weight = torch.zeros_like(z), 0
    for client in cohort:
        data = data_of(client)
        total.add_(train(z, data, rho=rho), alpha=len(data[0]))
        weight += len(data[0])
    z.copy_(total / weight)


states, control, start = {}, torch.zeros_like(z), z.clone()


def scaffold(cohort):
    deltas, changes = torch.zeros_like(z), torch.zeros_like(z)
    for client in cohort:
        data, own = data_of(client), states.get(client, 0)
        delta = train(z, data, control - own) - z
        steps = int(epochs) * -(-len(data[0]) // workload.batch_size)
        states[client] = own - control - delta / (steps * LEARNING_RATE)
        deltas += delta
        changes += states[client] - own
    z.add_(deltas / len(cohort))
    control.add_(changes / workload.clients)


def fedper(cohort):
    body, total = len(z) - sum(p.numel() for p in model[-1].parameters()), torch.zeros_like(z)
    for client in cohort:
        z[body:] = states.get(client, start[body:])
        total += (u := train(z, data_of(client)))
        states[client] = u[body:].clone()
    z.copy_(total / len(cohort))


def ditto(cohort):
    """With a pull of strength 1."""
    linear = -z
    for client in cohort:
        states[client] = train(states.get(client, start), data_of(client), linear, 1)
    fedavg(cohort)


at_work, version = [], 0


def fedbuff(cohort):
    """Twice the buffer's size are at work, at equal speeds. Each trains when its update is due."""
    global version
    total, download, size = torch.zeros_like(z), z.clone(), len(cohort)
    at_work.extend((client, download, version) for client in cohort * (1 + (not at_work)))
    for _ in range(size):
        client, model, since = at_work.pop(0)
        total.add_(train(model, data_of(client)) - model, alpha=(1 + version - since) ** -0.5)
    z.add_(total / size)
    version += 1


def isgd(cohort):
    """On the complete graph among those present."""
    before = [states.get(client, start) for client in cohort]
    mean = sum(before) / len(cohort)
    for client, x in zip(cohort, before, strict=True):
        states[client] = train(x, data_of(client)) + 0.5 * len(cohort) / workload.clients * (
            mean - x
        )
        z.add_(states[client] - x, alpha=1 / workload.clients)


numerator, denominator = z.clone(), torch.ones(())


def insa(cohort):
    """With fedsim's defaults for the convexity, memory, balance and factor."""
    changes = []
    for client in cohort:
        previous, dual, beta = states.get(client, (start, torch.zeros_like(z), 1.0))
        tolerance = 0.999 * 2**0.5 / (2**0.5 + (beta / INSA["convexity"]) ** 0.5)
        u = train(z, data_of(client), -dual - beta * z, beta, tolerance)
        moved, gap = u - previous, u - z
        primal, dual_residual = beta * moved.norm(), gap.norm()
        balance, factor = INSA["balance"], INSA["factor"]
        new = beta * factor if dual_residual > balance * primal else beta
        new = beta / factor if primal > balance * dual_residual else new
        states[client] = u, dual - beta * gap, new
        numerator.add_(moved + gap, alpha=beta / workload.clients)
        changes += [(new - beta, u)] if new != beta else []
    z.copy_((numerator / denominator + INSA["memory"] * z) / (1 + INSA["memory"]))
    for change, u in changes:
        numerator.add_(u, alpha=change / workload.clients)
        denominator.add_(change / workload.clients)


if method == "fedadmm-insa":
    INSA = json.loads(Path(folder, "insa.json").read_text())
methods = {f.__name__: f for f in (scaffold, isgd, fedper, ditto, fedbuff)}
methods |= {"fedadmm-insa": insa, "fedsam": lambda cohort: fedavg(cohort, rho=0.1)}
play = methods.get(method, fedavg)
for _ in range(int(rounds)):
    play(torch.randperm(workload.clients)[: workload.cohort].tolist())
    round_done()
with torch.no_grad():
    torch._foreach_copy_(parameters, pieces(z))
if workload.model != "resnet" and workload.shape is None:  # the others are only timed
    report_accuracy(model, folder)
