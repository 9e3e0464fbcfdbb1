import itertools
import math
import re
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from fedsim.strategies.isgd import InteractingSGD
from support import on_quadratic, own_points, watched

import fedsim

FOUR = {"curvatures": [1, 2, 3, 4], "centres": [0, 1, 2, 3], "dimension": 1}
RING = {"topology": "ring", "weights": 0.5, "strength": 1}
TOPOLOGIES = [
    "complete",
    "ring",
    "path",
    "star",
    "torus",
    "barbell",
    "random-regular",
    "erdos-renyi",
]


@pytest.mark.slow
@pytest.mark.parametrize(("strength", "variance"), [(10, 0.107708), (0, 0.512821)])
def test_stationary_variances(strength, variance, run):
    keys = on_quadratic(150, 0.05, 10, dimension=20_000, centres=0)
    points = own_points(run(keys, strategy=InteractingSGD(strength=strength, noise=1)))
    assert points.square().mean() == pytest.approx(variance, rel=0.02)
    assert points.mean(dim=0).square().mean() == pytest.approx(0.051282, rel=0.03)


def test_each_mode_of_a_ring_has_its_own_variance(run):
    keys = on_quadratic(100, 0.1, 6, dimension=20_000, centres=0)
    points = own_points(run(keys, strategy=InteractingSGD(**RING, noise=1))).numpy()
    rates = 1 + 1 - np.cos(2 * np.pi * np.arange(6) / 6)
    found = (np.abs(np.fft.fft(points, axis=0, norm="ortho")) ** 2).mean(axis=1)
    assert found == pytest.approx(1 / (rates * (2 - 0.1 * rates)), rel=0.04)


def test_plain_interaction_stops_at_a_biased_point(run):
    result = run(on_quadratic(300, 0.1, **FOUR), strategy=InteractingSGD(**RING))
    expected = np.array([0.962963, 1.157407, 1.981481, 2.694444])
    assert own_points(result)[:, 0].tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    assert result.model.x.item() == pytest.approx(expected.mean(), abs=1e-6)
    assert result.metrics[-1]["consensus_distance"] == pytest.approx(expected.var(), abs=1e-6)


def test_the_exact_variant_follows_its_equations_to_the_optimum(run):
    strategy, history = watched("isgd", **RING, exact=True)
    run(on_quadratic(850, 0.1, **FOUR), strategy=strategy)
    laplacian = nx.laplacian_matrix(nx.cycle_graph(4)).toarray() / 2
    x, y = np.zeros(4), np.zeros(4)
    for found in history[:20]:
        x = x - 0.1 * (np.arange(1, 5) * (x - np.arange(4)) + laplacian @ (x + y))
        y = y + 0.1 * laplacian @ x
        assert found[:, 0].numpy() == pytest.approx(x, abs=1e-13)
    assert history[-1][:, 0].tolist() == pytest.approx([2] * 4, abs=1e-9)


@pytest.mark.slow
def test_the_exact_variant_stays_exact_on_lossy_links(run):
    strategy = InteractingSGD(**RING, exact=True, link_loss=0.3)
    points = own_points(run(on_quadratic(800, 0.1, **FOUR), strategy=strategy))
    assert points[:, 0].tolist() == pytest.approx([2] * 4, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("exact", "edge"), [(False, 9.5), (True, 9.4)])
def test_the_edge_of_stability_is_where_the_theory_puts_it(exact, edge, run):
    """With h = 1, l_N = 2 and lr = 0.1."""
    for strength, grows in ((edge - 0.05, False), (edge + 0.05, True)):
        strategy = InteractingSGD(**RING | {"strength": strength}, exact=exact, spread=1)
        rows = run(on_quadratic(200, 0.1, 4), strategy=strategy).metrics
        assert (rows[-1]["consensus_distance"] > rows[100]["consensus_distance"]) == grows


@pytest.mark.parametrize(("exact", "limit"), [(False, "10"), (True, "9.9")])
def test_a_certainly_unstable_strength_is_refused_with_the_limit(exact, limit, run):
    strategy = InteractingSGD(**RING | {"strength": 10}, exact=exact)
    with pytest.raises(fedsim.InputError, match=f"below {limit} could work"):
        run(on_quadratic(1, 0.1, 4), strategy=strategy)


@pytest.mark.parametrize(
    ("topology", "clients", "weights", "gap"),
    [
        ("complete", 10, "metropolis", 1),
        ("ring", 10, 0.5, 0.190983),
        ("path", 10, 0.5, 0.048943),
        ("path", 50, 0.5, 0.001973),
        ("star", 7, "unit", 1),
        ("torus", 16, "unit", 2),
    ],
)
def test_the_summary_gives_the_spectral_gap(topology, clients, weights, gap, capsys):
    strategy = InteractingSGD(topology=topology, weights=weights)
    fedsim.run({}, overrides=on_quadratic(1, 0.1, clients), strategy=strategy)
    summary = capsys.readouterr().err
    assert float(re.search(r"spectral gap (\S+)", summary)[1]) == pytest.approx(gap, abs=1e-6)
    assert "against a limit of" in summary


@pytest.mark.parametrize("topology", ["ring", "star", "torus", "random-regular"])
def test_the_sparse_spectrum_is_the_dense_one(topology):
    graph = InteractingSGD(topology=topology).graph(600, 0)
    dense = np.linalg.eigvalsh(graph.laplacian(torch.float64).to_dense())
    assert graph.spectrum() == pytest.approx((1, dense[1], dense[-1]), rel=1e-6)


@pytest.mark.slow
def test_a_ring_of_many_clients_is_never_made_dense(run):
    """A dense Laplacian of this ring would take 20 GB."""
    graph = InteractingSGD(topology="ring", weights="unit").graph(50_000, 0)
    assert graph.laplacian(torch.float64).values().numel() == 3 * 50_000
    assert graph.spectrum() == pytest.approx(
        (1, 2 - 2 * math.cos(2 * math.pi / 50_000), 4), rel=1e-4
    )
    result = run(on_quadratic(2, 0.5, 50_000), strategy=InteractingSGD(topology="ring"))
    assert result.model.x.tolist() == [0.75, 0.75]


@pytest.mark.parametrize(
    ("topology", "clients"), [("ring", 2), ("torus", 4), ("ring", 1), *((t, 9) for t in TOPOLOGIES)]
)
def test_mixing_keeps_the_mean_with_absent_clients_and_lost_links(topology, clients, run):
    strategy, history = watched("isgd", topology=topology, spread=1, link_loss=0.2)
    keys = on_quadratic(12, 0.1, clients, curvatures=1e-300)
    run(keys | {"server.clients_per_round": max(clients - 2, min(clients, 2))}, strategy=strategy)
    torch.testing.assert_close(history[-1].mean(dim=0), history[0].mean(dim=0), rtol=0, atol=1e-14)
    assert clients == 1 or history[-1].var(dim=0).sum() < history[0].var(dim=0).sum()


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_metropolis_weights_are_doubly_stochastic(topology):
    graph = InteractingSGD(topology=topology).graph(12, 1)
    graph = graph.link_by_link() if topology == "complete" else graph
    laplacian = graph.laplacian(torch.float64).to_dense()
    mixing = torch.eye(12) - laplacian
    assert torch.equal(mixing, mixing.T)
    assert mixing.min() >= 0
    torch.testing.assert_close(mixing.sum(dim=0), torch.ones(12).double())


@pytest.mark.parametrize("weights", ["metropolis", "unit", 0.3])
def test_the_complete_graph_equals_the_list_of_all_its_links(weights, run):
    Path("links").write_text("".join(f"{a} {b}\n" for a, b in itertools.combinations(range(6), 2)))
    keys = on_quadratic(8, 0.1, 6) | {"server.clients_per_round": 4}
    options = {"weights": weights, "exact": True, "spread": 1}
    whole = run(keys, strategy=InteractingSGD(**options))
    listed = run(keys, strategy=InteractingSGD(**options, topology="edge-list", edges="links"))
    torch.testing.assert_close(own_points(whole), own_points(listed), rtol=0, atol=1e-13)


def test_the_complete_graph_of_many_clients_stores_no_links(run):
    """Its 200 million links would take 5 GB."""
    keys = on_quadratic(1, 0.1, 20_000, curvatures=1e-300) | {"server.evaluate_models": 0}
    result = run(keys, strategy=InteractingSGD(spread=1))
    # Two uniform coordinates have a variance of 2/3, and all move half way to their mean.
    assert result.metrics[0]["consensus_distance"] == pytest.approx(2 / 3 / 4, rel=0.02)


def test_tiny_rings_and_tori_have_no_double_links():
    links = [
        len(InteractingSGD(topology=t).graph(n, 0).links) for t, n in (("ring", 2), ("torus", 4))
    ]
    assert links == [1, 4]


def test_links_are_lost_at_the_given_rate(run):
    strategy, history = watched("isgd", topology="ring", spread=1, strength=0.01, link_loss=0.3)
    run(on_quadratic(400, 0.1, 2, curvatures=1e-300), strategy=strategy)
    still = [torch.equal(a, b) for a, b in itertools.pairwise(history)]
    assert np.mean(still) == pytest.approx(0.3, abs=0.06)


def test_a_disconnected_graph_is_reported(capsys):
    Path("links.txt").write_text("0 1\n2 3\n")
    strategy = {"name": "isgd", "topology": "edge-list", "edges": "links.txt"}
    fedsim.run({"strategy": strategy}, overrides=on_quadratic(1, 0.1, 5))
    assert "spectral gap 0; disconnected: its 3 parts" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "0 1 0.5\n1 2 2\n",
        "# mine\r\nsource,target,weight\r\n1,0,0.5\r\n\r\n2, 1, 2,\r\n0,1,0.5\r\n",
        "von;nach;Gewicht\n0;1;0,5\n1;2;2\n",
        '"0"\t"1"\t0,5 # weak\n1.0\t2.0\t2e0',
        "0 1 {'weight': 0.5}\n1 2 {'weight': 2}\n",
    ],
)
def test_an_edge_list_reads_the_same_however_it_was_saved(text):
    Path("links").write_text(text, encoding="utf-8-sig")
    graph = InteractingSGD(topology="edge-list", edges="links").graph(3, 0)
    assert (graph.links.tolist(), graph.weights.tolist()) == ([[0, 1], [1, 2]], [0.5, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n1 3", "line 2: a link joins two different clients from 0 to 2"),
        ("-1 2\n0 1", "line 1: cannot read"),
        ("0 1\n1 x", "line 2: cannot read"),
        ("0 1 -2", "no weight"),
        ("0 1 1\n1 0 2", "already has another weight"),
        ("0 1 1\n1 2", "only some links"),
        ("a b", "no links"),
    ],
)
def test_a_bad_edge_list_is_refused(text, message):
    Path("links").write_text(text)
    with pytest.raises(fedsim.InputError, match=message):
        InteractingSGD(topology="edge-list", edges="links").graph(3, 0)


@pytest.mark.parametrize(
    ("mirror", "to_model"),
    [
        ("simplex", lambda z: np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)),
        ("positive", np.exp),
        ("preconditioned", lambda z: np.linalg.solve([[2, 1], [1, 3]], z.T).T),
    ],
)
def test_mirror_descent_acts_and_interacts_on_the_dual(mirror, to_model, run):
    strategy = InteractingSGD(**RING, mirror=mirror, preconditioner=[[2, 1], [1, 3]])
    keys = on_quadratic(15, 0.02, **FOUR | {"dimension": 2, "condition": 3})
    laplacian = nx.laplacian_matrix(nx.cycle_graph(4)).toarray() / 2
    z = np.zeros((4, 2))
    for _ in range(15):
        gradient = np.outer([1, 2, 3, 4], [1, 3]) * (to_model(z) - np.arange(4)[:, None])
        z = z - 0.02 * (gradient + laplacian @ z)
    assert own_points(run(keys, strategy=strategy)).numpy() == pytest.approx(to_model(z), abs=1e-12)


def test_the_clients_own_accuracy_is_logged_beside_the_mean_models(run):
    ring, alone = (run({"strategy.topology": t}, "isgd-digits").summary for t in ("ring", "none"))
    assert ring["test_accuracy"] > ring["own_test_accuracy"] > alone["own_test_accuracy"] + 0.2


@pytest.mark.parametrize("rounds", [4, 5, 6])
def test_with_few_taking_part_the_mean_and_the_consensus_are_those_of_all(rounds, run):
    keys = on_quadratic(rounds, 0.1, 10, centres=0) | {"server.clients_per_round": 2}
    result = run(keys | {"strategy": {"name": "isgd", "spread": 1.0, "noise": 0.3}})
    points = own_points(result)
    torch.testing.assert_close(result.model.x.detach(), points.mean(dim=0), rtol=0, atol=1e-14)
    variance = points.var(dim=0, correction=0).sum().item()
    assert result.metrics[-1]["consensus_distance"] == pytest.approx(variance, rel=1e-12)


def test_an_edge_list_whose_weights_come_first_is_not_misread(run):
    Path("links.csv").write_text("Weight;From;To\n2;0;1\n3;1;2\n")
    with pytest.raises(fedsim.InputError, match="line 1: the weight must come third"):
        run(strategy=InteractingSGD(topology="edge-list", edges="links.csv"))
