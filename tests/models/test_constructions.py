import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from support import invoke

import fedsim
from fedsim import InputError
from fedsim.experimental import (
    cluster_classifier,
    optimal_pairing,
    simultaneous_control,
    width_two_classifier,
)

SEEDS = st.integers(0, 2**31)
SIGMA = {"relu": lambda s: np.maximum(s, 0), "clipped": lambda s: np.clip(s, 0, 1)}


def by_scipy(flow, points):
    """The ODE itself, integrated by a solver that knows nothing of shears."""
    for w, a, b in zip(*(c.detach().numpy() for c in (flow.w, flow.a, flow.b)), strict=True):

        def field(_, flat, w=w, a=a, b=b):
            return (SIGMA[flow.activation](flat.reshape(-1, w.shape[1]) @ a.T + b) @ w).ravel()

        solved = solve_ivp(field, (0, flow.duration), points.ravel(), rtol=1e-10, atol=1e-10)
        points = solved.y[:, -1].reshape(points.shape)
    return points


def apply(module, points):
    return module(torch.as_tensor(points)).detach().numpy()


def write(name, header, rows):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


@settings(max_examples=25)
@given(st.integers(1, 20), st.integers(2, 5), st.integers(1, 25), SEEDS)
def test_simultaneous_control_reaches_every_goal_within_the_bound(count, dimension, width, seed):
    points, goals = np.random.default_rng(seed).normal(size=(2, count, dimension))
    flow = simultaneous_control(points, goals, width)
    sweeps = 1 if dimension > count else 2
    assert flow.w.shape == (sweeps * math.ceil(count / width), width, dimension)
    np.testing.assert_allclose(by_scipy(flow, points), goals, atol=1e-6)
    np.testing.assert_allclose(apply(flow.inverse, goals), points, atol=1e-5)


def test_a_hundred_points_and_points_on_a_lattice_are_steered():
    random = np.random.default_rng(0)
    lattice = np.array(list(itertools.product(range(5), range(5))), float)
    for points, goals in (random.normal(size=(2, 100, 2)), (lattice, random.permutation(lattice))):
        np.testing.assert_allclose(
            apply(simultaneous_control(points, goals, 7), points), goals, atol=1e-6
        )


@pytest.mark.parametrize(("activation", "each"), [("clipped", 2), ("relu", 3)])
@settings(max_examples=10)
@given(st.integers(1, 15), st.integers(1, 15), st.integers(2, 4), SEEDS)
def test_clusters_lift_the_smaller_class_alone(activation, each, zeros, ones, dimension, seed):
    labels = np.repeat([0, 1], [zeros, ones])
    points = np.random.default_rng(seed).normal(size=(len(labels), dimension))
    network = cluster_classifier(points, labels, activation)
    assert network.flow.w.shape[:2] == (each * math.ceil(min(zeros, ones) / dimension), 1)
    start = apply(network.lift, points)
    end, lifted = by_scipy(network.flow, start), labels == (ones <= zeros)
    assert (start.min() > -1e-12, start.max() < 1, end[lifted, -1].min() > 1.99) == (True,) * 3
    np.testing.assert_allclose(end[~lifted], start[~lifted], atol=1e-5)
    assert (apply(network, points).argmax(axis=1) == labels).all()


def test_clusters_separate_250_random_points_a_class():
    points, labels = np.random.default_rng(0).random((500, 2)), np.arange(500) % 2
    assert (apply(cluster_classifier(points, labels), points).argmax(axis=1) == labels).all()


@pytest.mark.parametrize(("count", "dimension", "classes"), [(1, 2, 1), (9, 1, 2), (1500, 3, 10)])
def test_width_two_memorises_any_labels(count, dimension, classes):
    random = np.random.default_rng(0)
    points, labels = random.normal(size=(count, dimension)), random.integers(0, classes, count)
    network = width_two_classifier(points, labels)
    state = np.maximum(apply(network.first, points), 0)
    for weight, bias in zip(network.weights.detach(), network.biases.detach(), strict=True):
        state = np.maximum(state @ weight.numpy().T + bias.numpy(), 0)
    assert state.shape == (count, 2)
    assert (apply(network.readout, state).argmax(axis=1) == labels).all()
    assert network.layers == count + 2 <= 2 * count + 4 * classes - 1


def test_the_pairing_is_the_best_of_all_permutations():
    points, goals = np.random.default_rng(1).normal(size=(2, 6, 2))
    costs = {p: ((points - goals[list(p)]) ** 2).sum() for p in itertools.permutations(range(6))}
    assert tuple(optimal_pairing(points, goals)) == min(costs, key=costs.get)


SQUARE = [[0, 0], [1, 0], [0, 1], [1, 1]]


@pytest.mark.parametrize(
    ("construct", "arguments", "reason"),
    [
        (simultaneous_control, ([[0], [1]], [[1], [0]]), "On a line"),
        (simultaneous_control, ([*SQUARE[:3], [1, 0]], SQUARE), "Points 2 and 4"),
        (simultaneous_control, (SQUARE, [*SQUARE[:3], [0, 0]]), "Goals 1 and 4"),
        (simultaneous_control, (SQUARE, SQUARE[:3]), "as many goals"),
        (simultaneous_control, ([[1 + k * 3e-16, 1] for k in range(4)], SQUARE), "too close"),
        (simultaneous_control, ([[0, math.nan]], [[0, 0]]), "finite"),
        (cluster_classifier, (SQUARE, [0, 1, 2, 0]), "two classes"),
        (cluster_classifier, ([[k, k] for k in range(4)], [0, 1, 0, 1]), "general position"),
        (width_two_classifier, ([[0, 0], [0, 0]], [0, 1]), "Points 1 and 2"),
        (width_two_classifier, (SQUARE, [0.5, 1, 0, 1]), "whole numbers"),
    ],
)
def test_impossible_inputs_are_refused_with_the_reason(construct, arguments, reason):
    with pytest.raises(InputError, match=reason):
        construct(*arguments)


@pytest.mark.parametrize(
    ("arguments", "size", "used", "bound"),
    [
        (["control", "points.csv", "--to=goals.csv", "--width=5"], "pieces", 6, 6),
        (["control", "pairs.csv", "--target=u", "--target=v"], "pieces", 24, 24),
        (["transport", "points.csv", "--to=goals.csv", "--width=12"], "pieces", 2, 2),
        (["clusters", "labelled.csv"], "pieces", 4, 4),
        (["width-2", "labelled.csv", "--target=kind"], "layers", 14, 31),
    ],
)
@pytest.mark.pictures
def test_the_command_builds_a_model_that_can_be_loaded(arguments, size, used, bound):
    points, goals = np.random.default_rng(0).normal(size=(2, 12, 2))
    kinds = ["rare" if k % 3 == 0 else "common" for k in range(12)]
    write("points.csv", "x,y", points)
    write("goals.csv", "y,x", goals[:, ::-1])
    write("pairs.csv", "x,y,u,v", np.hstack([points, goals]))
    write("labelled.csv", "x,y,kind", [[*p, kind] for p, kind in zip(points, kinds, strict=True)])
    result = invoke("construct", *arguments, "--out=out")
    assert f"{size} {used} bound {bound}" in " ".join(result.stdout.split()), result.stderr
    assert json.loads(Path("out/summary.json").read_text())["model"][size] == used
    assert list(Path("out").glob("*.png"))
    outputs = apply(fedsim.load_model("out"), points)
    if arguments[0] == "transport":
        goals = goals[optimal_pairing(points, goals)]
    if "labelled.csv" in arguments:
        assert outputs.argmax(axis=1).tolist() == [kind == "rare" for kind in kinds]
    else:
        np.testing.assert_allclose(outputs, goals, atol=1e-8)


def test_the_command_refuses_before_it_writes():
    write("points.csv", "x,y,z", [[0, 0, 1], [1, 2, 3]])
    result = invoke("construct", "control", "points.csv", "--out=out")
    assert (result.exit_code, Path("out").exists()) == (2, False)
    assert "model.lift = true" in result.stderr


def test_a_lifted_control_is_the_linear_interpolant(run):
    summary = run({"selection.points": 20, "sweep": None}, "approximation").summary
    assert summary["test_rmse"] ** 2 == pytest.approx(2.81, rel=0.02)
    assert summary["model"]["pieces"] == 3
