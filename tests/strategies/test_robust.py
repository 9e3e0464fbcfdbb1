"""Robust rules, and the clients that collude against them."""

import pytest
import torch
from fedsim.strategies.centred_clipping import CentredClipping
from fedsim.strategies.neighbour_mixing import mixed
from support import QUADRATIC, Point, assert_agree, blobs, by_client, quadratics
from torch import nn

from fedsim import Update

# One step takes a client to its centre, so from 0 its update is that centre.
KEYS = QUADRATIC | {"client.lr": 1, "data.standardize": False}


def moved_to(run, keys, centres, sizes=None):
    return run(KEYS | keys, model=Point(), data=quadratics(centres, sizes)).model.x.item()


def test_the_geometric_median_of_a_triangle(run):
    model, corners = nn.Linear(1, 2, bias=False).double(), torch.tensor([[0, 0], [1, 0], [0, 1.0]])
    nn.init.zeros_(model.weight)
    data = by_client(
        [torch.ones(n, 1) for n in (1, 9, 2)],
        [c.repeat(n, 1) for c, n in zip(corners, (1, 9, 2), strict=True)],
    )
    keys = KEYS | {"strategy.name": "geometric-median", "client.lr": 2}
    found = run(keys, model=model, data=data).model.weight[:, 0].tolist()
    assert found == pytest.approx([(3 - 3**0.5) / 6] * 2, abs=1e-6)


def test_the_geometric_median_shakes_off_a_huge_outlier(run):
    found = moved_to(run, {"strategy.name": "geometric-median"}, [1, 2, 3, 1e30, 1e30])
    assert found == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("clients", [7, 8])
@pytest.mark.parametrize(
    ("ours", "flowers"),
    [
        ({"name": "median"}, {"name": "flwr:FedMedian"}),
        ({"name": "krum", "hostile": 2}, {"name": "flwr:Krum", "num_malicious_nodes": 2}),
        (
            {"name": "krum", "hostile": 2, "chosen": 3},
            {"name": "flwr:MultiKrum", "num_malicious_nodes": 2, "num_nodes_to_select": 3},
        ),
    ],
)
def test_the_median_and_krum_are_flowers(ours, flowers, clients, run):
    keys = {"rounds": 3, "partition.clients": clients, "data.test_fraction": 0}
    keys |= {"adversary.kind": "sign-flip", "adversary.clients": [1, 4]}
    live = {"model": nn.Linear(5, 3).double(), "data": blobs(56)}
    runs = [run(keys, {"strategy": strategy}, **live) for strategy in (ours, flowers)]
    assert_agree(runs[0].folder, runs[1].folder, 1e-12)


@pytest.mark.parametrize("name", ["median", "krum"])
def test_a_huge_outlier_and_a_lone_client(name, run):
    assert moved_to(run, {"strategy.name": name}, [3, 3, 3, 2, 1e30]) == pytest.approx(3)
    assert moved_to(run, {"strategy.name": name}, [3]) == pytest.approx(3)


def test_centred_clipping_remembers_its_centre(run):
    class Fixed(CentredClipping):
        def train(self, cohort, z):
            return Update({"delta": torch.tensor([[1], [2], [100.0]]).double()[cohort.clients]})

    for rounds, wanted in ((1, 5 / 3), (2, 5 / 3 + 20 / 9)):
        given = {"model": Point(), "data": quadratics([0, 0, 0]), "strategy": Fixed(radius=2)}
        assert run(KEYS | {"rounds": rounds}, **given).model.x.item() == pytest.approx(wanted)
    assert moved_to(run, {"strategy.name": "centred-clipping"}, [1, 2, 100]) == pytest.approx(5 / 3)


def test_nearest_neighbour_mixing(run):
    steps = torch.tensor([[0], [1], [3], [100.0]]).double()
    assert mixed(steps, 0)[:, 0].tolist() == [26] * 4
    assert mixed(steps, 1)[:, 0].tolist() == pytest.approx([4 / 3, 4 / 3, 4 / 3, 104 / 3])
    keys = {"strategy.name": "geometric-median", "strategy.mixing": 1}
    assert moved_to(run, keys, [0, 1, 3, 100]) == pytest.approx(4 / 3, abs=1e-4)


@pytest.mark.parametrize("name", ["fedavg", "flwr:FedAvg", "fedbuff"])
def test_ipm_scales_the_mean_by_its_closed_form(name, run):
    keys = KEYS | {"adversary.kind": "ipm", "adversary.clients": [1, 4], "adversary.scale": 3}
    result = run(
        keys | {"strategy.name": name}, model=Point(1.0), data=quadratics([2, 50, 3, 7, 50])
    )
    assert result.model.x.item() == pytest.approx(1 + 3 * (5 - 2 - 3 * 2) / 5)


def test_alie_shifts_by_the_papers_quantile_of_the_sample_deviation(run):
    honest, keys = (
        torch.arange(5.0, 25),
        {"adversary.kind": "alie", "adversary.clients": [*range(5)]},
    )
    wanted = honest.mean() - 5 / 25 * 0.253347 * honest.std()
    assert moved_to(run, keys, range(25)) == pytest.approx(wanted)


@pytest.mark.parametrize(("hostile", "clients"), [(2, 10), (1, 3)])
def test_alie_still_attacks_where_the_papers_quantile_is_not_above_zero(hostile, clients, run):
    honest = torch.arange(float(hostile), clients)
    keys = {"adversary.kind": "alie", "adversary.clients": [*range(hostile)]}
    wanted = honest.mean() - hostile / clients * 1.5 * honest.std()
    assert moved_to(run, keys, range(clients)) == pytest.approx(wanted)
