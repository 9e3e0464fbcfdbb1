import numpy as np
import pytest
import torch
from PIL import Image

from fedsim import InputError
from fedsim.data.source import Wanted
from fedsim.data.sources.analytic import LeastSquares, MullerBrown


@pytest.mark.parametrize(
    ("start", "minimiser", "minimum"),
    [
        ([-0.7, 1.3], [-0.558224, 1.441726], -146.699517),
        ([0.7, 0.1], [0.623499, 0.028038], -108.166724),
        ([-0.1, 0.5], [-0.050011, 0.466694], -80.767818),
    ],
)
def test_descent_finds_the_minima_of_muller_brown(start, minimiser, minimum, run):
    keys = {"data.name": "muller-brown", "model.start": start, "rounds": 4, "client.epochs": 200}
    result = run(keys)
    assert result.model.x.tolist() == pytest.approx(minimiser, abs=1e-6)
    assert result.summary["test_loss"] == pytest.approx(minimum, abs=1e-6)
    assert result.summary["test_gap"] == pytest.approx(minimum + 146.699517, abs=1e-6)


@pytest.mark.parametrize("saddle", [[-0.822002, 0.624313], [0.212487, 0.292988]])
def test_the_saddles_of_muller_brown(saddle):
    raw, point = MullerBrown().load(Wanted()), torch.tensor(saddle, dtype=torch.float64)

    def f(x):
        return raw.objective.function(x[None], raw.test.targets)[0]

    hessian = torch.func.hessian(f)(point)
    assert torch.linalg.solve(hessian, torch.func.grad(f)(point)).abs().max() < 1e-6
    assert hessian.det() < 0


@pytest.mark.parametrize("shared", [True, False])
def test_least_squares_has_its_condition_number_and_minimum(shared):
    raw = LeastSquares(shared=shared).load(Wanted(clients=4))
    matrix, values = np.split(raw.test.targets.numpy(), [-1], axis=1)
    assert np.linalg.cond(matrix.T @ matrix) == pytest.approx(200)
    assert raw.objective.minimum == pytest.approx(np.linalg.lstsq(matrix, values)[1][0] / 2000)
    assert np.bincount(raw.groups.numbers).tolist() == [1000 if shared else 250] * 4


@pytest.mark.pictures
def test_particles_in_the_plane_are_drawn(run):
    result = run({"rounds": 20}, "muller-brown")
    assert np.shape(result.metrics[-1]["positions"]) == (12, 2)
    with Image.open(result.folder / "paths.png") as picture:
        assert len(picture.getcolors(2**24)) > 100


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.centres": [1, 2], "partition.clients": 3}, "one entry for each"),
        ({"model.name": "mlp"}, "leaving model.name out"),
        ({"model.start": [1, 2, 3]}, "give 2 coordinates"),
        ({"model.loss": "mse"}, "its own loss"),
    ],
)
def test_what_does_not_fit_an_objective_is_refused(keys, message, run):
    with pytest.raises(InputError, match=message):
        run({"data.name": "quadratic"} | keys)
