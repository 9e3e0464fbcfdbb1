"""Asynchronous rounds, against a simulation that takes one event at a time."""

from itertools import accumulate
from pathlib import Path

import pytest
import torch
from federations import DATA, FULL, assert_close, network
from fedsim.strategies.fedasync import FedAsync
from fedsim.strategies.fedbuff import FedBuff
from support import QUADRATIC, Point, assert_identical, quadratics
from torch import nn

import fedsim

KEYS = QUADRATIC | {"server.log_clients": True, "server.evaluate_every": 0, "client.lr": 0.5}
INSTANT = {"devices.upload": 1e15, "devices.download": 1e15}
CENTRES, SECONDS = [1, 2, 4, 8, 16, 32], [1.0, 1.13, 2.71, 3.3, 7.9, 1.57]


def timed(seconds):
    Path("devices.csv").write_text("\n".join(["speed", *(repr(1 / s) for s in seconds)]))
    return KEYS | INSTANT | {"devices.path": "devices.csv"}


@pytest.mark.parametrize("size", [1, 2, 4])
def test_fedbuff_with_everyone_at_work(size, run):
    z, now, at_work, times, cohorts = 0, 0, {}, [], []
    for version in range(12):
        for client in set(range(6)) - at_work.keys():
            at_work[client] = now + SECONDS[client], version, 0.5 * (CENTRES[client] - z)
        cohorts.append(sorted(sorted(at_work, key=at_work.get)[:size]))
        arrived = [at_work.pop(client) for client in cohorts[-1]]
        z += sum((1 + version - since) ** -0.5 * step for _, since, step in arrived) / size
        times.append(now := max(arrived)[0])
    keys, strategy = timed(SECONDS) | {"rounds": 12}, FedBuff(buffer_size=size)
    result = run(keys, model=Point(), data=quadratics(CENTRES), strategy=strategy)
    assert [row["clients"]["id"] for row in result.metrics] == cohorts
    assert [*accumulate(row["simulated_seconds"] for row in result.metrics)] == pytest.approx(times)
    assert result.model.x.item() == pytest.approx(z)


def test_a_fixed_number_is_at_work_and_those_of_one_version_train_together(run):
    calls = []

    class Watched(FedBuff):
        def train(self, cohort, z):
            calls.append((cohort.round, len(cohort)))
            return super().train(cohort, z)

    keys = timed([2.0] * 40) | {"rounds": 10, "server.clients_per_round": 6}
    result = run(keys, model=Point(), data=quadratics(range(40)), strategy=Watched(buffer_size=3))
    assert calls == [(1, 6 + 2), *((round, 3) for round in range(2, 11))]
    assert result.summary["simulated_seconds"] == pytest.approx(30 / 6 * 2)
    assert result.summary["local_steps"] == 30


def test_clients_that_start_and_end_together_give_unweighted_fedavg(run):
    keys, data = KEYS | {"rounds": 2}, quadratics([0, 6, 12], [1, 5, 2])
    result = run(keys, model=Point(), data=data, strategy=FedBuff(buffer_size=3))
    assert result.model.x.item() == pytest.approx(4.5)
    assert {row["staleness"] for row in result.metrics} == {0}


def test_batch_statistics_of_such_clients_are_fedavgs(run):
    given, keys = {"model": network(nn.BatchNorm1d(4)), "data": DATA}, FULL | {"rounds": 1}
    found, wanted = run(keys, strategy=FedBuff(), **given), run(keys, **given)
    assert_close(dict(found.model.named_buffers()), dict(wanted.model.named_buffers()))


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, 0.3),
        ({"discount": "constant"}, 0.6),
        ({"discount": "hinge", "hinge": 1}, 0.6 / 21),
        ({"discount": "hinge"}, 0.6),
    ],
)
def test_fedasync_discounts_a_model_that_is_three_updates_old(options, wanted, run):
    keys = timed([1, 3.5]) | {"rounds": 4, "client.lr": 1}
    result = run(keys, model=Point(), data=quadratics([0, 1]), strategy=FedAsync(**options))
    assert [row["staleness"] for row in result.metrics] == [0, 0, 0, 3]
    assert result.model.x.item() == pytest.approx(wanted)


def test_it_resumes_bit_for_bit_with_late_and_offline_clients_in_flight(run):
    keys = {
        "partition.clients": 20,
        "server.clients_per_round": 8,
        "rounds": 8,
        "server.deadline": 0.2,
    }
    keys |= {"devices.speed": {"median": 700}, "devices.dropout": 0.2, "server.evaluate_every": 4}
    keys |= {"strategy.name": "fedbuff", "strategy.buffer_size": 3, "compression.kind": "top-k"}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))
    whole, stopped = run(keys, model=model), run(keys, model=model, stop_after=3)
    fedsim.resume(stopped.folder, model=model, quiet=True)
    assert_identical(stopped.folder, whole.folder)
    assert {why for row in whole.metrics for why in row.get("dropped", ())} == {"late", "offline"}
