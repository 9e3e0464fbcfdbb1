import math

import numpy as np
import pytest
import torch
from fedsim.strategies.easgd import EASGD
from fedsim.strategies.langevin_ensemble import EnsembleLangevin
from fedsim.strategies.langevin_nonreversible import NonReversibleLangevin
from fedsim.strategies.langevin_preconditioned import PreconditionedLangevin
from support import OWN_CLIENTS, Point, on_quadratic, own_points, quadratics, watched

import fedsim


def test_easgd_follows_its_equations(run):
    result = run(on_quadratic(10, 0.1, centres=[0, 3, 9], dimension=1), strategy=EASGD())
    x, centre = np.zeros(3), 0
    for _ in range(10):
        x, centre = x - 0.1 * (x - [0, 3, 9]) - 0.3 * (x - centre), centre + 0.3 * sum(x - centre)
    assert own_points(result)[:, 0].numpy() == pytest.approx(x, abs=1e-13)
    assert result.model.x.item() == pytest.approx(centre, abs=1e-13)


def test_easgds_exchange_conserves_the_sum(run):
    keys = on_quadratic(8, 0.1, 5, curvatures=1e-300) | {"server.clients_per_round": 3}
    results = [run(keys, strategy=EASGD(spread=1), stop_after=last) for last in (1, 8)]
    first, last = (own_points(result).sum(dim=0) + result.model.x for result in results)
    torch.testing.assert_close(first, last, rtol=0, atol=1e-14)
    assert not torch.equal(results[0].model.x, results[1].model.x)


def test_an_ensemble_step_has_the_mean_and_covariance_of_its_equation():
    models = torch.randn(8, 2, generator=torch.Generator().manual_seed(0)).double()
    federation = fedsim.Federation(torch.zeros(2), torch.ones(8), 8, None, 0, None)

    class Steps:
        clients = torch.arange(8)

        def __len__(self):
            return 8

        def each(self, name):
            return -0.5 * models

    def move(round):
        server = fedsim.Server(federation, round, 0.5, Steps.clients, None, {}, {"models": models})
        return (
            EnsembleLangevin(noise=math.sqrt(2)).aggregate(server, Steps()).rows["models"] - models
        )

    moves = torch.stack([move(round) for round in range(4000)])
    covariance = models.T.cov(correction=0)
    drift = 0.5 * (-models @ covariance + 3 / 8 * (models - models.mean(dim=0)))
    torch.testing.assert_close(moves.mean(dim=0), drift, rtol=0, atol=0.06)
    torch.testing.assert_close((moves - drift).flatten(0, 1).T.cov(), covariance, rtol=0, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("corrected", "variance"), [(True, 1.0), (False, 0.63)])
def test_the_ensemble_samples_a_standard_normal(corrected, variance, run):
    strategy, history = watched("langevin-ensemble", noise=math.sqrt(2))

    class Uncorrected(type(strategy)):
        def aggregate(self, server, replies):
            before = server.rows("models", replies.clients)
            result = super().aggregate(server, replies)
            result.rows["models"] -= 0.01 * 3 / 8 * (before - before.mean(dim=0))
            return result

    keys = on_quadratic(60_000, 0.01, 8, centres=0)
    run(keys, strategy=strategy if corrected else Uncorrected(**dict(strategy)))
    assert torch.stack(history[1000:]).var().item() == pytest.approx(variance, abs=0.03)


def test_too_small_an_ensemble_is_refused(run):
    with pytest.raises(fedsim.InputError, match="2 parameters need 4 clients"):
        run(on_quadratic(1, 0.01, 3), strategy=EnsembleLangevin())


@pytest.mark.parametrize("as_matrix", [False, True])
def test_a_rotation_makes_both_rates_5_5(as_matrix, run):
    g = 4.5 / math.sqrt(10)
    strategy = NonReversibleLangevin(noise=0, rotation=[[0, g], [-g, 0]] if as_matrix else g)
    keys = on_quadratic(1, 0.01, 1, condition=10, centres=0)
    columns = [run(keys | {"model.start": e}, strategy=strategy).model.x for e in ([1, 0], [0, 1])]
    drift = (torch.eye(2) - torch.stack(columns, dim=1).detach()) / 0.01
    assert drift.numpy() == pytest.approx(np.array([[1, -10 * g], [g, 10]]))
    assert torch.linalg.eigvals(drift).tolist() == pytest.approx([5.5, 5.5], abs=1e-4)


@pytest.mark.parametrize(
    "strategy",
    [
        NonReversibleLangevin(noise=math.sqrt(2)),
        pytest.param(
            PreconditionedLangevin(noise=math.sqrt(2), preconditioner=[[2, 0.5], [0.5, 1]]),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_stationary_law_is_exp_minus_f(strategy, run):
    points = own_points(run(on_quadratic(150, 0.02, 3000, condition=2), strategy=strategy))
    assert points.mean(dim=0).tolist() == pytest.approx([1, 1], abs=0.08)
    assert points.T.cov().numpy() == pytest.approx(np.diag([1, 0.5]), abs=0.08)


def test_the_inverse_hessian_step_has_its_divergence_term(run):
    """f = x^4/4 at x = 1: f' = 1, K = (9 x^4 + 16)^(-1/2) = 1/5, and K' = -18 K^3."""

    def step(noise, **options):
        strategy = PreconditionedLangevin(noise=noise, regularization=4, **options)
        result = run(
            OWN_CLIENTS | {"rounds": 1, "client.lr": 0.1},
            model=Point(1.0),
            data=quadratics([0.0]),
            loss=lambda outputs, _: outputs.pow(4).mean() / 4,
            strategy=strategy,
        )
        return result.model.x.item() - 1

    assert step(0, preconditioner="hessian") == pytest.approx(-0.1 / 5)
    # The same seed draws the same noise, so a constant K of 1/5 differs by the term alone.
    difference = step(2, preconditioner="hessian") - step(2, preconditioner=0.2)
    assert difference == pytest.approx(0.1 * 2**2 / 2 * -18 / 125, rel=1e-5)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (PreconditionedLangevin(preconditioner=[1, 2, 3]), "has 2 parameters"),
        (PreconditionedLangevin(preconditioner=[[1, 2], [2, 1]]), "positive definite"),
        (NonReversibleLangevin(rotation=[[0, 1], [1, 0]]), "antisymmetric"),
    ],
)
def test_a_matrix_that_cannot_serve_is_refused(strategy, message, run):
    with pytest.raises(fedsim.InputError, match=message):
        run(on_quadratic(1, 0.1), strategy=strategy)
