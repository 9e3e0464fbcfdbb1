import itertools

import numpy as np
import pytest
import torch
from scipy.interpolate import LinearNDInterpolator
from support import by_client

from fedsim import InputError
from fedsim.data.sources.rastrigin import rastrigin
from fedsim.experimental import curvature_points, mesh_points


def f(points):
    return rastrigin(torch.as_tensor(points, dtype=torch.float64).view(len(points), -1)).numpy()


def square(side):
    return np.array(list(itertools.product(np.linspace(-2.5, 2.5, side), repeat=2)))


def test_the_function_has_its_published_values():
    np.testing.assert_allclose(f([0.0, 1.0]), [-35, -14.188781], atol=1e-6)


@pytest.mark.parametrize(
    ("count", "errors"),
    [(12, (19.7, 3.28, 13.9)), (20, (2.81, 3.12, 1.88)), (100, (0.0043, 2.17, 0.0028))],
)
def test_interpolation_errors_on_the_line(count, errors):
    x = np.linspace(-2.5, 2.5, 100_001)
    y = f(x)
    choices = [np.linspace(-2.5, 2.5, count)]
    choices += [curvature_points(x, y, count, rule, floor=0) for rule in ("authors", "classical")]
    found = [np.mean((np.interp(x, chosen, f(chosen)) - y) ** 2) for chosen in choices]
    assert found == pytest.approx(errors, rel=0.01, abs=5e-5)


def test_a_straight_line_gets_even_points():
    x = np.linspace(0, 1, 101)
    np.testing.assert_allclose(curvature_points(x, 3 * x + 1, 5), np.linspace(0, 1, 5))


def test_a_mesh_of_144_points_interpolates_eight_times_better_than_a_grid():
    fine, test = square(31), square(101)
    kept = fine[mesh_points(fine, f(fine), 144)]
    mesh, grid = (
        np.mean((LinearNDInterpolator(points, f(points))(test) - f(test)) ** 2)
        for points in (kept, square(12))
    )
    assert len(kept) == 144
    assert grid == pytest.approx(37.1, rel=0.05)
    assert mesh < 5


def test_a_plane_reduces_to_its_corners():
    points = square(7)
    assert mesh_points(points, points @ [2, -1], 3).tolist() == [0, 6, 42, 48]


@pytest.mark.pictures
@pytest.mark.parametrize("kind", ["random", "grid", "curvature"])
def test_each_client_keeps_few_of_its_own_samples(kind, run):
    inputs = [torch.linspace(0, 1, 50)[:, None], torch.linspace(5, 6, 3)[:, None]]
    keys = {"selection": {"kind": kind, "points": 8}, "partition.kind": "column", "rounds": 1}
    keys |= {"data.test_fraction": 0, "server.log_clients": True, "client.lr": 1e-3}
    result = run(keys, data=by_client(inputs, [x.square() for x in inputs]))
    assert result.metrics[0]["clients"]["gradient_evaluations"] == [8, 3]
    assert (result.folder / "fit.png").exists()


def test_curvature_refuses_data_that_is_no_function_of_one_input(run):
    with pytest.raises(InputError, match="inputs of dimension 1"):
        run({"selection.kind": "curvature"})
