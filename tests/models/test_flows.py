import io
import math

import numpy as np
import pytest
import torch
from support import assert_agree, invoke

import fedsim
from fedsim.models.controlled_flow import ControlledFlow, Solver
from fedsim.models.flow import Density


def random_flow(solver, activation="tanh", pieces=2):
    generator = torch.Generator().manual_seed(0)
    w, a, b = torch.randn(3, pieces, 3, 2, generator=generator, dtype=torch.float64)
    return ControlledFlow(w / 2, a, b[..., 0], 0.5, activation, solver)


POINTS = torch.randn(7, 2, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


@pytest.mark.parametrize(
    ("solver", "tolerance"),
    [(Solver("euler", 400), 2e-2), (Solver("rk4", 30), 1e-7), (Solver("dopri5", 1, 1e-10), 1e-7)],
)
def test_one_neuron_follows_its_closed_form(solver, tolerance):
    w, a = torch.tensor([[1.0, -0.5], [0.3, -0.9]], dtype=torch.float64)
    flow = ControlledFlow(
        w[None, None], a[None, None], a.new_full((1, 1), 0.2), 1.5, "relu", solver
    )
    c, height = float(a @ w), (POINTS @ a + 0.2).relu()
    exact = POINTS + height[:, None] * w * math.expm1(1.5 * c) / c
    ends, log_determinant = flow.with_log_determinant(POINTS)
    torch.testing.assert_close(ends, exact, atol=tolerance, rtol=0)
    torch.testing.assert_close(log_determinant, 1.5 * c * height.sign(), atol=1e-7, rtol=0)
    torch.testing.assert_close(flow.inverse(exact), POINTS, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("rk4", 4)])
def test_fixed_steps_converge_at_their_order(method, order):
    exact = random_flow(Solver("dopri5", 1, 1e-13))(POINTS)
    coarse, fine = ((random_flow(Solver(method, n))(POINTS) - exact).norm().item() for n in (8, 16))
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.15)


def test_the_adjoint_gives_the_gradient_of_backpropagation():
    flows = random_flow(Solver("rk4", 20)), random_flow(Solver("dopri5", 2, 1e-9))
    direct, adjoint = (torch.autograd.grad(f(POINTS).sin().sum(), [f.w, f.a, f.b]) for f in flows)
    torch.testing.assert_close(adjoint, direct, atol=1e-6, rtol=0)


def test_the_log_determinant_is_the_jacobians_and_the_mass_is_one():
    flow = random_flow(Solver("rk4", 10))
    jacobians = torch.vmap(torch.func.jacrev(flow))(POINTS)
    torch.testing.assert_close(
        flow.with_log_determinant(POINTS)[1], jacobians.logdet(), atol=1e-5, rtol=0
    )
    axis = torch.linspace(-8, 8, 81, dtype=torch.float64)
    mass = Density(flow)(torch.cartesian_prod(axis, axis)).exp().sum() * 0.2**2
    assert mass.item() == pytest.approx(1, abs=1e-4)


def test_a_federated_flow_nears_the_entropy_and_samples_in_the_datas_units(run):
    """Rows of N((100, -3), S), whose entropy is log(2 pi e) + log det(S) / 2."""
    covariance = np.array([[25.0, 4.5], [4.5, 1.0]])
    rows = np.random.default_rng(0).multivariate_normal([100, -3], covariance, 2000)
    np.savetxt("rows.csv", rows, delimiter=",", header="=a,b", comments="")
    keys = {"data": {"name": "table", "path": "rows.csv", "task": "density"}, "rounds": 10}
    keys |= {
        "model": {"name": "flow", "pieces": 2, "horizon": 2, "steps": 1},
        "client": {"batch_size": 40, "lr": 0.05},
    }
    result = run(keys)
    entropy = math.log(2 * math.pi * math.e) + math.log(np.linalg.det(covariance)) / 2
    assert result.summary["test_loss"] == pytest.approx(entropy, abs=0.15)
    assert (result.folder / "density.png").exists()
    printed = invoke("sample", result.folder, "--count=4000").stdout
    drawn = np.loadtxt(io.StringIO(printed), delimiter=",", skiprows=1)
    assert printed.startswith("'=a,b\n")
    np.testing.assert_allclose(drawn.mean(axis=0), [100, -3], atol=0.5)
    assert np.corrcoef(drawn.T)[0, 1] == pytest.approx(0.9, abs=0.07)


def test_an_ode_separates_non_iid_moons_and_is_drawn(run):
    result = run({"rounds": 25, "server.evaluate_every": 0}, "ode-moons")
    assert result.summary["test_accuracy"] > 0.97
    assert (result.folder / "trajectories.png").exists()
    points = POINTS.float()
    assert torch.equal(fedsim.load_model(result.folder)(points), result.model(points))
    halfway = result.model.readout(result.model.trajectory(points)[4])
    assert torch.equal(result.model.cut(2)(points), halfway)
    assert "takes a run with" in invoke("sample", result.folder).stderr


@pytest.mark.slow
def test_a_turnpike_model_needs_only_half_its_depth(run):
    summary = run({"server.evaluate_every": 0, "model.turnpike": True}, "ode-moons").summary
    assert summary["model"]["half_depth_accuracy"] > summary["test_accuracy"] - 0.02 > 0.95


def test_turnpike_training_takes_the_gradient_of_the_loss_along_the_path(run):
    labels = torch.arange(7) % 2
    model = {"name": "neural-ode", "turnpike": True, "control_penalty": 0.3, "pieces": 2}
    keys = {"model": model, "partition.clients": 1, "data.test_fraction": 0, "client.lr": 1}
    before, after = (run(keys | {"rounds": n}, data=(POINTS, labels)).model for n in (0, 1))
    flow, x, losses = before.flow, POINTS.float(), []
    for piece in (0, 0, 1, 1):
        x = x + (x @ flow.a[piece].T + flow.b[piece]).relu() @ flow.w[piece]
        losses.append(torch.nn.functional.cross_entropy(before.readout(x), labels))
    (sum(losses) / 4 + 0.15 * sum(c.square().sum() for c in flow.parameters()) / 2).backward()
    for old, new in zip(before.parameters(), after.parameters(), strict=True):
        torch.testing.assert_close(new, old - old.grad)


SMALL = {"data.name": "circles", "data.samples": 90, "partition.kind": "quantity", "rounds": 2}
SMALL |= {"partition.clients": 3, "model.name": "neural-ode", "model.pieces": 2}


@pytest.mark.parametrize(
    "keys",
    [
        {"model.solver": "rk4"},
        {"strategy.name": "fedadmm-insa", "client.epochs": 2, "model.turnpike": True},
        {"strategy.name": "isgd", "model.lift": 3},
        {"model.name": "flow", "model.steps": 1},
    ],
    ids=str,
)
def test_batched_equals_the_loop(keys, run):
    batched, loop = (run(SMALL | keys | {"runtime.backend": name}) for name in ("vmap", "loop"))
    assert_agree(batched.folder, loop.folder)


def test_an_adaptive_solver_trains_as_fine_fixed_steps_do(run):
    keys = SMALL | {"rounds": 1, "model.activation": "tanh", "client.batch_size": "full"}
    adaptive = run(keys | {"model.solver": "dopri5", "model.tolerance": 1e-6})
    assert_agree(adaptive.folder, run(keys | {"model.solver": "rk4", "model.steps": 8}).folder)


@pytest.mark.slow
def test_a_turnpike_ode_learns_fashion_and_needs_half_its_depth(run, fashion_mnist):
    summary = run({"data.path": fashion_mnist, "server.evaluate_every": 0}, "ode-fashion").summary
    assert summary["test_accuracy"] > 0.8
    assert summary["model"]["half_depth_accuracy"] > summary["test_accuracy"] - 0.02
