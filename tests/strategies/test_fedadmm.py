import json
import math
from pathlib import Path

import pytest
import torch
from support import OWN_CLIENTS, QUADRATIC, Point, by_client, checkpoint, on_quadratic, quadratics
from torch import nn

import fedsim
from fedsim.experiments.scenario.sections import STRATEGY

# What the authors' implementation computes on a small ridge regression (Song, Wang and Zuazua).
PUBLISHED = json.loads((Path(__file__).parents[1] / "fixtures/admm-trajectories.json").read_text())


def logging_the_model(name, **options):
    class Logged(STRATEGY.resolve(name)):
        def aggregate(self, server, replies):
            result = super().aggregate(server, replies)
            log = {f"z{index}": value for index, value in enumerate(result.model)}
            return fedsim.Aggregate(result.model, result.keep, log)

    return Logged(**options)


@pytest.mark.parametrize("backend", ["loop", "vmap", "fused", "compiled"])
@pytest.mark.parametrize("case", PUBLISHED["cases"], ids=lambda case: case["strategy"])
def test_the_authors_trajectories(case, backend, run):
    inputs, targets = (
        [torch.tensor(client[key], dtype=torch.float64) for client in PUBLISHED["clients"]]
        for key in "xy"
    )
    model = nn.Linear(3, 1, bias=False).double()
    model.load_state_dict({"weight": torch.tensor([PUBLISHED["z0"]], dtype=torch.float64)})
    options = {} if case["strategy"] == "fedadmm" else {"convexity": PUBLISHED["c"]}
    options |= {"safeguard": False} if case["strategy"] == "fedadmm-insa" else {}
    keys = QUADRATIC | {
        "rounds": len(case["rounds"]),
        "client.lr": PUBLISHED["learning_rate"],
        "client.epochs": PUBLISHED["max_epochs"],
        "client.weight_decay": PUBLISHED["c"],
        "server.cohorts": [round["cohort"] for round in case["rounds"]],
        "server.log_clients": True,
        "runtime.backend": backend,
    }
    strategy = logging_the_model(case["strategy"], penalty=case["initial_penalty"], **options)
    result = run(keys, model=model, data=by_client(inputs, targets), strategy=strategy)
    penalties = dict.fromkeys(range(4), case["initial_penalty"])
    for row, expected in zip(result.metrics, case["rounds"], strict=True):
        penalties |= zip(row["clients"]["id"], row["clients"]["penalty"], strict=True)
        assert [row["z0"], row["z1"], row["z2"]] == pytest.approx(expected["z"], rel=0, abs=1e-9)
        assert row["clients"]["local_epochs"] == expected["epochs"]
        assert row["local_epochs"] == sum(expected["epochs"])
        assert list(penalties.values()) == expected["penalties_after"]


@pytest.mark.parametrize("name", ["fedadmm", "fedadmm-in", "fedadmm-insa"])
def test_partial_participation_reaches_the_optimum(name, run):
    keys = {"strategy.name": name, "server.clients_per_round": 2, "rounds": 100}
    keys |= {"client.lr": 0.3, "client.epochs": 5, "server.evaluate_every": 0}
    result = run(QUADRATIC | keys, model=Point(), data=quadratics([0.0, 3.0, 9.0]))
    assert result.model.x.item() == pytest.approx(4, abs=1e-6)


@pytest.mark.parametrize(("lr", "steps", "least"), [(0.05, 1, 1), (0.05, 24, 0.25), (0.01, 3, 1)])
def test_insa_lowers_a_penalty_only_as_far_as_the_local_steps_can_follow(lr, steps, least, run):
    keys = on_quadratic(150, lr) | {"strategy.name": "fedadmm-insa", "client.epochs": steps}
    result = run(keys)
    assert min(row["penalty"] for row in result.metrics) >= least
    assert result.summary["test_loss"] < 0.01


def test_insa_raises_a_penalty_only_as_far_as_local_descent_is_stable(run):
    class Raising(STRATEGY.resolve("fedadmm-insa")):
        def next_penalty(self, penalty, primal, dual):
            return 2 * penalty

    rows = run(on_quadratic(6, 0.1), strategy=Raising()).metrics
    assert [row["penalty"] for row in rows] == [2, 4, 8, 8, 8, 8]


def test_absent_clients_keep_their_duals(run):
    live = {"model": Point(), "data": quadratics([1.0, 3.0, 9.0])}
    keys = {"strategy.name": "fedadmm", "server.cohorts": [[0, 1, 2], [1]], "rounds": 2}
    folder = run(QUADRATIC | keys, stop_after=1, **live).folder
    before = checkpoint(folder)["client/dual"]
    fedsim.resume(folder, quiet=True, **live)
    after = checkpoint(folder)["client/dual"]
    assert before.all()
    assert (before == after).flatten().tolist() == [True, False, True]


def test_nesterovs_momentum_lowers_the_greatest_penalty(run):
    keys = {"strategy.name": "fedadmm", "client.momentum": 0.5, "client.nesterov": True}
    with pytest.raises(fedsim.InputError, match="any penalty of 30 or more"):  # 2 * 1.5 / 2 / lr
        run(keys | {"strategy.penalty": 31, "client.lr": 0.05})


@pytest.mark.parametrize(("penalty", "reason"), [(0, "greater than 0"), (40, "diverges")])
def test_a_penalty_that_cannot_work_is_refused(penalty, reason, run):
    with pytest.raises(fedsim.InputError, match=f"strategy.penalty: .*{reason}"):
        run({"strategy.name": "fedadmm", "strategy.penalty": penalty})


def test_the_stopping_tests_gradients_are_counted(run):
    keys = OWN_CLIENTS | {"strategy.name": "fedadmm-in", "rounds": 1, "client.epochs": 50}
    keys |= {"client.batch_size": 2, "client.lr": 0.01, "model.loss": "half-mse"}
    row = run(keys, model=Point(), data=quadratics([1.0], sizes=[10])).metrics[0]
    # Each step shrinks the gradient by 0.98, which passes 0.1238 after 104 steps: 21 epochs.
    assert (row["local_epochs"], row["local_steps"]) == (21, 105)
    assert (row["criterion_evaluations"], row["gradient_evaluations"]) == (220, 430)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [0.1, 1, 10])
def test_insa_learns_mnist_from_any_initial_penalty(penalty, run, reference_data):
    keys = {"data.path": reference_data / "mnist", "server.evaluate_every": 0}
    summary = run(keys | {"strategy.penalty": penalty}, "admm-mnist-mlp").summary
    assert summary["test_accuracy"] >= 0.84
    assert penalty != 1 or summary["local_epochs"] < 20_000 / 2


@pytest.mark.parametrize("backend", ["loop", "vmap", "compiled"])
def test_the_estimate_stops_when_the_closed_form_says_and_takes_no_pass(backend, run):
    """With the curvature h + 1, each step shrinks the gradient by 1 - lr (h + 1)."""
    inputs = [torch.full((4, 1), h**0.5, dtype=torch.float64) for h in (1, 3, 0.01)]
    data = by_client(inputs, [torch.ones(4, dtype=torch.float64)] * 3)
    keys = QUADRATIC | {"strategy.name": "fedadmm-in", "strategy.criterion": "estimate"}
    keys |= {
        "client.batch_size": 2,
        "client.epochs": 9,
        "client.lr": 0.1,
        "data.standardize": False,
    }
    keys |= {"server.log_clients": True, "runtime.backend": backend}
    (row,) = run(keys, model=nn.Linear(1, 1, bias=False).double(), data=data).metrics
    tolerance = 0.999 * 2**0.5 / (2**0.5 + 10)
    wanted = [1 + math.ceil(math.log(tolerance, (1 - 0.1 * (h + 1)) ** 2)) for h in (1, 3, 0.01)]
    assert row["clients"]["local_epochs"] == [min(epochs, 9) for epochs in wanted] == [6, 4, 9]
    assert row["criterion_evaluations"] == 0


def test_an_estimate_that_never_stops_changes_no_batch(run):
    keys = {
        "rounds": 2,
        "client.epochs": 2.5,
        "strategy.name": "fedadmm-in",
        "strategy.convexity": 1e-12,
    }
    exact, estimated = (run(keys | {"strategy.criterion": c}).model for c in ("exact", "estimate"))
    torch.testing.assert_close(exact.state_dict(), estimated.state_dict(), rtol=0, atol=0)
    with pytest.raises(fedsim.InputError, match="momentum"):
        run(keys | {"strategy.criterion": "estimate", "client.momentum": 0.9})


def test_clients_that_see_few_directions_make_the_error_swing(run):
    """Each of N clients sees one of N coordinates. With sin(a)^2 = 1/N, exact solves and a small
    penalty, the error after k rounds is cos(a)^(k - 1) cos((k + 1) a).
    """
    data = by_client(
        list(torch.eye(8, dtype=torch.float64).split(1)), [torch.zeros(1).double()] * 8
    )
    model, angle = nn.Linear(8, 1, bias=False).double(), math.asin(8**-0.5)
    nn.init.ones_(model.weight)
    keys = QUADRATIC | {
        "rounds": 12,
        "client.lr": 1,
        "client.epochs": 3,
        "data.standardize": False,
    }
    result = run(keys, model=model, data=data, strategy=logging_the_model("fedadmm", penalty=1e-3))
    wanted = [math.cos(angle) ** (k - 1) * math.cos((k + 1) * angle) for k in range(1, 13)]
    assert [row["z0"] for row in result.metrics] == pytest.approx(wanted, abs=0.005)
