"""FedNova, FedDyn, MOON, FedSAM and FFA-LoRA, against closed forms and plain loops."""

import copy
import math

import pytest
import torch
from federations import CLIENTS, DATA, FULL, assert_close, averaged, network, trained
from fedsim.strategies.fednova import FedNova
from support import NEEDS_NEW_VMAP, QUADRATIC, Point, by_client, quadratics
from torch import nn
from torch.nn.functional import cosine_similarity

from fedsim import InputError


def point_after(run, keys, data, start=0.0):
    return run(QUADRATIC | keys, model=Point(start), data=data).model.x.item()


def test_fednova_weighs_unequal_steps_alike(run):
    """Clients of equal weight take 1 and 4 steps."""

    class Unequal(FedNova):
        def train(self, cohort, z):
            descend, steps = cohort.descend, 1 + 3 * cohort.clients[:, None]
            cohort.descend = lambda *given: descend(*given, steps=steps)
            return super().train(cohort, z)

    keys = QUADRATIC | {"client.lr": 0.1, "server.evaluate_every": 0}
    for rounds, wanted in ((1, 0.10746875), (70, 0.462293)):
        result = run(
            keys | {"rounds": rounds}, model=Point(), data=quadratics([0, 1]), strategy=Unequal()
        )
        assert result.model.x.item() == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(
    ("momentum", "mu", "weights", "lengths"),
    [(0.9, 0, (1, 5.61), (1, 5.61)), (0, 2, (1, 2.44), (1, 3))],
)
def test_fednova_under_momentum_or_a_proximal_term(momentum, mu, weights, lengths, run):
    u = velocity = 0
    for _ in range(3):
        velocity = momentum * velocity + (u - 2) + mu * u
        u -= 0.1 * velocity
    wanted = (lengths[0] + 3 * lengths[1]) / 4 * (0.1 / weights[0] + 3 * u / weights[1]) / 4
    keys = {"strategy.name": "fednova", "strategy.mu": mu, "client.momentum": momentum}
    keys |= {"client.batch_size": 1, "client.lr": 0.1}
    assert point_after(run, keys, quadratics([1, 2], [1, 3])) == pytest.approx(wanted)


def test_fednova_refuses_adam(run):
    with pytest.raises(InputError, match="Adam"):
        run({"strategy.name": "fednova", "client.optimizer": "adam"})


def test_feddyn_reaches_the_common_optimum(run):
    """The curvatures are 1 and 3, and the centres 0 and 1."""
    roots = [torch.tensor([[h**0.5]], dtype=torch.float64) for h in (1, 3)]
    data, model = (
        by_client(roots, [0 * roots[0][0], roots[1][0]]),
        nn.Linear(1, 1, bias=False).double(),
    )
    nn.init.zeros_(model.weight)
    keys = QUADRATIC | {"strategy.name": "feddyn", "strategy.alpha": 3, "data.standardize": False}
    keys |= {"client.epochs": 40, "client.lr": 0.2}
    found = [
        run(keys | {"rounds": n}, model=model, data=data).model.weight.item() for n in (1, 2, 3)
    ]
    assert found == pytest.approx([0.5, 0.625, 0.6875])


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_feddyn_by_default_is_admm_with_a_penalty_that_follows_the_local_work(schedule, run):
    """A plain loop in terms of the duals, for clients that take 1, 2 and 3 steps."""
    centres, sizes, cohorts = [1.0, 2.0, 4.0], [1, 4, 5], [[0, 2], [1, 2], [0, 1], [0, 1, 2]]
    z, duals, steps = 0, [0, 0, 0], [1, 2, 3]
    for round, cohort in enumerate(cohorts):
        lr = 0.2 * (1 if schedule == "constant" else (1 + math.cos(math.pi * round / 4)) / 2)
        alphas = [0.4 / (lr * count) for count in steps]
        weights, moves = [n * alpha for n, alpha in zip(sizes, alphas, strict=True)], {}
        for i in cohort:
            u = z
            for _ in range(steps[i]):
                u -= lr * (u - centres[i] + duals[i] + alphas[i] * (u - z))
            moves[i], duals[i] = u - z, duals[i] + alphas[i] * (u - z)
        z += sum(weights[i] * moves[i] for i in cohort) / sum(weights[i] for i in cohort)
        z += sum(n * dual for n, dual in zip(sizes, duals, strict=True)) / sum(weights)
    keys = {"strategy.name": "feddyn", "server.cohorts": cohorts, "rounds": 4, "client.lr": 0.2}
    keys |= {"client.batch_size": 2, "client.lr_schedule": schedule}
    assert point_after(run, keys, quadratics(centres, sizes)) == pytest.approx(z)


def test_feddyn_divides_by_the_population_and_does_not_weigh(run):
    centres, sizes, cohorts = [1, 2, 4], [1, 2, 6], [[0, 2], [1, 2]]
    z, drifts, total = 0, [0, 0, 0], 0
    for cohort in cohorts:
        alphas = {i: 0.5 / (3 * sizes[i] / 9) for i in cohort}
        steps = {i: (centres[i] + a * (z - drifts[i])) / (1 + a) - z for i, a in alphas.items()}
        drifts = [drift + steps.get(i, 0) for i, drift in enumerate(drifts)]
        total += sum(steps.values()) / 3
        z += sum(steps.values()) / 2 + total
    keys = {"strategy.name": "feddyn", "strategy.alpha": 0.5, "server.cohorts": cohorts}
    keys |= {"rounds": 2, "client.epochs": 50, "client.lr": 0.5}
    assert point_after(run, keys, quadratics(centres, sizes)) == pytest.approx(z)


@pytest.mark.parametrize("backend", [pytest.param("auto", marks=NEEDS_NEW_VMAP), "loop"])
def test_moon_is_its_plain_loop_with_frozen_references(backend, run, caplog):
    model = network(nn.BatchNorm1d(4))
    z, old = copy.deepcopy(model), [None] * 4
    for _ in range(3):
        for client, (inputs, _) in enumerate(CLIENTS):
            module = copy.deepcopy(z).train()
            optimizer = torch.optim.SGD(module.parameters(), 0.2)
            for _ in range(2):
                features = module[:-1](inputs)
                loss = nn.functional.cross_entropy(module[-1](features), CLIENTS[client][1])
                if old[client] is not None:
                    others = (m.eval()[:-1](inputs).detach() for m in (z, old[client]))
                    logits = torch.stack([cosine_similarity(features, r) / 0.5 for r in others], 1)
                    loss = loss - 5 * logits.log_softmax(1)[:, 0].mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            old[client] = module
        z.load_state_dict(averaged(old))
    keys = FULL | {
        "strategy.name": "moon",
        "strategy.mu": 5,
        "rounds": 3,
        "runtime.backend": backend,
    }
    assert_close(run(keys, model=model, data=DATA).model.state_dict(), z.state_dict())
    assert "one at a time" not in caplog.text


def test_moon_adds_a_constant_while_the_last_model_is_the_servers(run):
    given = {"model": network(), "data": by_client(*([part] for part in CLIENTS[1]))}
    moon, fedavg = run(FULL | {"strategy.name": "moon"}, **given), run(FULL, **given)
    assert_close(moon.model.state_dict(), fedavg.model.state_dict())
    extra = [
        a["local_loss"] - b["local_loss"] for a, b in zip(moon.metrics, fedavg.metrics, strict=True)
    ]
    assert extra == pytest.approx([0, math.log(2)])


@pytest.mark.parametrize(("start", "wanted"), [([3, 4], [2.67, 3.56]), ([0, 0], [0, 0])])
@pytest.mark.parametrize("backend", ["loop", "compiled"])
def test_fedsam_takes_the_gradient_uphill(start, wanted, backend, run):
    model = nn.Linear(2, 1, bias=False).double()
    model.weight.data[0] = torch.tensor(start)
    data = by_client([2**0.5 * torch.eye(2, dtype=torch.float64)], [torch.zeros(2).double()])
    keys = QUADRATIC | {"strategy.name": "fedsam", "strategy.rho": 0.5, "client.lr": 0.1}
    result = run(
        keys | {"data.standardize": False, "runtime.backend": backend}, model=model, data=data
    )
    assert result.model.weight[0].tolist() == pytest.approx(wanted)
    assert result.summary["gradient_evaluations"] == 4


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "fednova"},
        {"name": "moon", "mu": 0},
        {"name": "fedsam", "rho": 0},
        {"name": "fedbn"},
        {"name": "fedper", "head": []},
        {"name": "fedrep", "head": []},
        {"name": "ifca", "clusters": 1},
        {"name": "fedavg-finetune"},
    ],
    ids=lambda keys: keys["name"],
)
def test_in_the_limit_it_is_fedavg(keys, run):
    model = network()
    result = run(FULL | {"rounds": 1}, {"strategy": keys}, model=model, data=DATA)
    wanted = averaged(trained(copy.deepcopy(model), client) for client in range(4))
    assert_close(result.model.state_dict(), wanted)


def test_ffa_lora_gives_the_mean_of_the_merged_layers(run):
    pytest.importorskip("peft")
    keys = FULL | {
        "strategy.name": "ffa-lora",
        "model.lora": {"rank": 2},
        "client.weight_decay": 0.1,
    }
    given = {"model": network(), "data": DATA}
    start, result = (run(keys | {"rounds": rounds}, **given) for rounds in (0, 1))
    own = [copy.deepcopy(start.model) for _ in CLIENTS]
    for client, module in enumerate(own):
        factors = [value for name, value in module.named_parameters() if "lora_B" in name]
        trained(module, client, 2, factors, weight_decay=0.1)
    assert result.summary["bytes_up"] == result.summary["bytes_down"] == 4 * 8 * 2 * (4 + 3)
    merged = averaged(module.merge_and_unload() for module in own)
    assert_close(result.model.merge_and_unload().state_dict(), merged)
    with pytest.raises(InputError, match=r"lora_A.* matches nothing.* Set model\.lora"):
        run(FULL | {"strategy.name": "ffa-lora"}, **given)
