"""Cohorts that the strategy chooses."""

from collections import Counter

import pytest
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.power_of_choice import PowerOfChoice
from support import QUADRATIC, Point, quadratics

from fedsim import RunError, SelectingStrategy

KEYS = QUADRATIC | {"server.log_clients": True, "server.evaluate_every": 0, "client.lr": 0.5}


def cohorts(result):
    return [row["clients"]["id"] for row in result.metrics]


def test_polling_everyone_picks_the_worst_and_averages_them_plainly(run):
    keys = KEYS | {
        "server.clients_per_round": 2,
        "devices.speed": 1,
        "devices.upload": 1e9,
        "devices.download": 1e9,
    }
    data = quadratics([1, -6, 2, 4, 0], [9, 1, 2, 3, 1])
    result = run(keys, model=Point(), data=data, strategy=PowerOfChoice(polled=5))
    (row,) = result.metrics
    assert (cohorts(result), result.model.x.item()) == ([[1, 3]], pytest.approx(-0.5))
    assert (row["polled"], row["bytes_down"], row["gradient_evaluations"]) == (5, 7 * 8, 16 + 4)
    assert row["simulated_seconds"] == pytest.approx(9 + 3)


def test_the_worst_of_fewer_candidates_is_found_among_those_candidates(run):
    polled = []

    class Watched(PowerOfChoice):
        def select(self, server, answers):
            polled.append(server.clients.tolist())
            return super().select(server, answers)

    keys = KEYS | {
        "server.clients_per_round": 1,
        "rounds": 12,
        "client.lr": 1e-6,
        "devices.dropout": 0.2,
    }
    result = run(keys, model=Point(), data=quadratics(range(1, 10)), strategy=Watched(polled=4))
    assert cohorts(result) == [[max(own)] for own in polled]
    assert {len(own) for own in polled} > {4}  # the offline ones do not answer


def test_without_spare_candidates_it_samples_by_size(run):
    keys = KEYS | {"server.clients_per_round": 1, "rounds": 200}
    result = run(
        keys, model=Point(), data=quadratics([0, 9], [4, 1]), strategy=PowerOfChoice(polled=1)
    )
    assert Counter(own for (own,) in cohorts(result))[0] == pytest.approx(160, abs=17)


class InTurn(SelectingStrategy, FedAvg):
    times: int = 1

    def select(self, server, answers):
        return server.clients[[server.round % 3] * self.times]


def test_a_choice_needs_no_poll_and_is_checked(run):
    given = {"model": Point(), "data": quadratics([0, 1, 2])}
    result = run(KEYS | {"rounds": 3}, strategy=InTurn(), **given)
    assert cohorts(result) == [[1], [2], [0]]
    assert "polled" not in result.metrics[0]
    with pytest.raises(RunError, match="select must return distinct clients"):
        run(KEYS, strategy=InTurn(times=2), **given)
