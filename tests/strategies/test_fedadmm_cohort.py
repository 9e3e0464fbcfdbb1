import math

import pytest
import torch
from support import (
    QUADRATIC,
    Point,
    assert_agree,
    assert_identical,
    by_client,
    checkpoint,
    on_quadratic,
    quadratics,
)
from torch import nn

import fedsim

COHORT = {"strategy.name": "fedadmm-cohort"}
BARE = {"strategy.adaptation": 0, "strategy.over_relax": False, "strategy.average": False}
NEVER_STOPS = {"strategy.convexity": 1e-30}

# A client has copies of one sample, so that the order of its batches cannot matter.
INPUTS = torch.tensor([[2, 0, 1], [0, 1, -1], [1, 2, 0], [-1, 1, 1], [1, 1, 2]]).double()
TARGETS = torch.tensor([1, -2, 3, 0, 2]).double()
SIZES, BATCH, EPOCHS = [1, 2, 4, 6, 7], 2, 8
COHORTS = [[0, 1], [2], [0, 3], [1, 4], [0, 1, 2, 3, 4], [2, 3], [0], [1, 2], [4], [0, 2]] * 2


def regression():
    model = nn.Linear(3, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    inputs = [x.expand(n, 3) for x, n in zip(INPUTS, SIZES, strict=True)]
    targets = [y.expand(n) for y, n in zip(TARGETS, SIZES, strict=True)]
    return {"model": model, "data": by_client(inputs, targets)}


def plain_client(client, z, dual, penalty, lr):
    u = z.clone().requires_grad_()
    optimizer, moves = torch.optim.SGD([u], lr), []
    tolerance = 0.999 * 2**0.5 / (2**0.5 + (penalty / 0.5) ** 0.5)
    while len(moves) < EPOCHS and not (moves and moves[-1] <= tolerance * moves[0]):
        before = u.detach().clone()
        for _ in range(math.ceil(SIZES[client] / BATCH)):
            optimizer.zero_grad()
            loss = (INPUTS[client] @ u - TARGETS[client]) ** 2 / 2
            (loss - dual @ (u - z) + penalty / 2 * (u - z).square().sum()).backward()
            optimizer.step()
        moves.append((u.detach() - before).norm())
    return u.detach(), len(moves)


def plain_loop(adaptation):
    """The server reads all clients' duals, where the strategy keeps a running sum."""
    shares = torch.tensor(SIZES).double() / sum(SIZES)
    z = average = torch.zeros(3).double()
    duals, strength, history = torch.zeros(5, 3).double(), 0.3, []
    for round, cohort in enumerate(COHORTS, 1):
        lr, share = 0.1 * 0.95 ** (round - 1), float(shares[cohort].sum())
        old_dual, models, weights, epochs = shares @ duals, [], [], 0
        for i in cohort:
            penalty = strength / (lr * EPOCHS * math.ceil(SIZES[i] / BATCH))
            u, taken = plain_client(i, z, duals[i], penalty, lr)
            relaxed = z + 3 / (2 + share) * (u - z)
            duals[i] -= penalty * (relaxed - z)
            models.append(relaxed)
            weights.append(shares[i] * penalty)
            epochs += taken
        history.append((strength, epochs))
        mean = torch.stack(weights) @ torch.stack(models) / sum(weights)
        if round > 1:
            cosine = (mean - z) @ old_dual / ((mean - z).norm() * old_dual.norm())
            strength = min(max(strength * math.exp(adaptation * cosine), 0.3), 2 / 3)
        z = mean - shares @ duals / (sum(weights) / share)
        average = average + max(share, 0.3, 1 / round) * (mean - average)
    return average, *zip(*history, strict=True)


@pytest.mark.parametrize("backend", ["loop", pytest.param("compiled", marks=pytest.mark.slow)])
def test_it_is_its_plain_loop(backend, run):
    keys = QUADRATIC | COHORT | {"strategy.adaptation": 0.5, "strategy.convexity": 0.5}
    keys |= {"client.batch_size": BATCH, "client.epochs": EPOCHS, "client.lr": 0.1}
    keys |= {"client.lr_decay": 0.95, "server.cohorts": COHORTS, "rounds": len(COHORTS)}
    result = run(keys | {"data.standardize": False, "runtime.backend": backend}, **regression())
    model, strengths, epochs = plain_loop(adaptation=0.5)
    torch.testing.assert_close(result.model.weight[0], model, rtol=0, atol=1e-10)
    assert [row["strength"] for row in result.metrics] == pytest.approx(strengths)
    assert [row["local_epochs"] for row in result.metrics] == list(epochs)
    # The case has clients that stop early, and a strength that meets its ceiling and falls again.
    assert sum(epochs) < EPOCHS * sum(map(len, COHORTS))
    assert min(strengths[strengths.index(2 / 3) :]) < 2 / 3


def test_with_all_clients_it_takes_the_steps_of_fedadmm(run):
    """FedADMM's z is the point from which the next round starts."""
    keys = QUADRATIC | {"rounds": 5, "client.epochs": 6, "client.lr": 0.1}
    live = {"model": Point(), "data": quadratics([1.0, 3.0, 9.0], sizes=[1, 2, 5])}
    ours = run(keys | COHORT | NEVER_STOPS | {"strategy.adaptation": 0}, **live)
    papers = run(keys | {"strategy.name": "fedadmm", "strategy.penalty": 0.3 / (0.1 * 6)}, **live)
    z = ours.model.x + checkpoint(ours.folder)["server/lead"]
    assert z.item() == pytest.approx(papers.model.x.item(), abs=1e-12)


@pytest.mark.parametrize(("options", "relaxation"), [({}, 3 / 2.25), (BARE, 1)])
def test_the_first_round_in_closed_form(options, relaxation, run):
    """From 0, K steps on (u - c)^2 / 2 + b u^2 / 2 reach c (1 - (1 - lr (1 + b))^K) / (1 + b)."""
    keys = QUADRATIC | COHORT | NEVER_STOPS | options | {"server.cohorts": [[1]]}
    keys |= {"client.epochs": 5, "client.lr": 0.1}
    result = run(keys, model=Point(), data=quadratics([1.0, 4.0], sizes=[3, 1]))
    penalty = 0.3 / (0.1 * 5)
    u = 4 * (1 - (1 - 0.1 * (1 + penalty)) ** 5) / (1 + penalty)
    assert result.model.x.item() == pytest.approx(relaxation * u)
    assert result.metrics[0]["penalty"] == pytest.approx(penalty)


@pytest.mark.slow
def test_it_ends_at_the_least_squares_solution_with_each_dual_its_clients_gradient(run):
    keys = QUADRATIC | COHORT | {"rounds": 300, "server.clients_per_round": 2, "client.lr": 0.1}
    keys |= {"client.batch_size": BATCH, "client.epochs": 2, "data.standardize": False}
    result = run(keys | {"server.evaluate_every": 0}, **regression())
    roots = torch.tensor(SIZES).double().sqrt()
    solution = torch.linalg.lstsq(roots[:, None] * INPUTS, roots * TARGETS).solution
    gradients = (INPUTS @ solution - TARGETS)[:, None] * INPUTS
    torch.testing.assert_close(result.model.weight[0], solution, rtol=0, atol=1e-6)
    torch.testing.assert_close(
        checkpoint(result.folder)["client/dual"], gradients, rtol=0, atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("cohort", [1, 5, 10])
def test_over_relaxation_is_stable_where_clients_solve_their_problems_exactly(cohort, run):
    """The worst case: a small penalty, so that every client lands on its own optimum."""
    keys = QUADRATIC | COHORT | {"rounds": 80, "server.clients_per_round": cohort}
    keys |= {"client.epochs": 100, "client.lr": 1, "server.evaluate_every": 0}
    result = run(keys, model=Point(), data=quadratics([1.0] * 10))
    assert result.model.x.item() == pytest.approx(1, abs=1e-3)


def test_with_momentum_clients_train_to_the_end_unless_the_exact_test_is_asked_for(run):
    keys = on_quadratic(1, 0.1, centres=[5.0]) | COHORT
    keys |= {"client.epochs": 50, "client.momentum": 0.5}
    (row,) = run(keys).metrics
    # Step k has the weight 2 - 0.5^(k - 1).
    assert row["penalty"] == pytest.approx(0.3 / (0.1 * 98))
    assert (row["local_epochs"], row["criterion_evaluations"]) == (50, 0)
    assert run(keys | {"strategy.criterion": "exact"}).metrics[0]["local_epochs"] < 50


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"client.optimizer": "adam"}, 'Set client.optimizer = "sgd"'),
        ({"client.momentum": 0.9, "strategy.criterion": "estimate"}, "with momentum"),
        ({"strategy.strength": 1.5}, "strategy.strength"),
        ({"privacy.noise_multiplier": 1}, 'Set privacy.noise_at = "client"'),
    ],
)
def test_what_cannot_work_is_refused(keys, message, run):
    with pytest.raises(fedsim.InputError, match=message):
        run(COHORT | keys)


def test_the_servers_dual_stays_the_clients_mean_through_drop_outs_and_a_resume(run):
    keys = QUADRATIC | COHORT | {"rounds": 12, "server.clients_per_round": 3, "client.epochs": 3}
    keys |= {"devices.dropout": 0.4, "data.standardize": False}
    unbroken, stopped = run(keys, **regression()), run(keys, stop_after=7, **regression())
    fedsim.resume(stopped.folder, quiet=True, **regression())
    assert_identical(stopped.folder, unbroken.folder)
    assert any("dropped" in row for row in unbroken.metrics)
    state, shares = checkpoint(unbroken.folder), torch.tensor(SIZES).double() / sum(SIZES)
    torch.testing.assert_close(state["server/dual"], shares @ state["client/dual"])


@pytest.mark.slow
def test_secure_aggregation_changes_nothing(run):
    keys = COHORT | {"rounds": 5, "server.clients_per_round": 4, "client.epochs": 3}
    assert_agree(run(keys | {"server.secure_aggregation": True}).folder, run(keys).folder)


@pytest.mark.slow
def test_under_strong_skew_the_adapted_penalty_keeps_the_loss_near_fedavgs(run):
    keys = {"partition": {"kind": "dirichlet", "alpha": 0.1, "clients": 50}, "rounds": 600}
    keys |= {"server.clients_per_round": 5, "server.evaluate_every": 0, "client.epochs": 2}
    keys["model.hidden"] = [32]
    fedavg, adapted, fixed = (
        run(keys | more).summary["test_loss"]
        for more in ({}, COHORT, COHORT | {"strategy.adaptation": 0})
    )
    assert adapted < min(fixed, 1.1 * fedavg)
