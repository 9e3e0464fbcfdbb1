"""Parts, lengths, losses, rules and loops of a strategy's own, against plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from federations import (
    BACKENDS,
    CLIENTS,
    DATA,
    FULL,
    SIZES,
    assert_close,
    at,
    averaged,
    network,
    trained,
    vector,
)
from fedsim.strategies.fedavg import FedAvg
from support import NEEDS_NEW_VMAP, assert_identical
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from fedsim import InputError, Part, Pull, RunError, Update, resume

ONE_ROUND = FULL | {"rounds": 1}
BATCHES = FULL | {"client.batch_size": 4}


def descending(how):
    """FedAvg on what `how(cohort, z)` returns."""

    class Custom(FedAvg):
        def train(self, cohort, z):
            return Update({"delta": how(cohort, z) - z})

    return Custom()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("part", ["0", "2.bias"])
def test_a_part_trains_alone_under_momentum_decay_and_a_pull(part, backend, run):
    model = network()
    inside = torch.cat(
        [torch.full((p.numel(),), n.startswith(part)) for n, p in model.named_parameters()]
    )

    def how(cohort, z):
        start = z + (cohort.clients[:, None] / 10).to(z.device)
        u = cohort.descend(start, Pull(0 * z, 0.3), part=Part(part), steps=3)
        assert torch.equal(u[:, ~inside], start[:, ~inside])
        return u

    def plain(client):
        module = at(model, vector(model) + client / 10)
        own = [p for name, p in module.named_parameters() if name.startswith(part)]
        return trained(module, client, 3, own, momentum=0.9, weight_decay=0.1 + 0.3)

    keys = {"client.momentum": 0.9, "client.weight_decay": 0.1, "runtime.backend": backend}
    result = run(ONE_ROUND | keys, model=model, data=DATA, strategy=descending(how))
    assert_close(result.model.state_dict(), averaged(map(plain, range(4))), 1e-7)
    assert result.summary["local_steps"] == 3 * 4


@pytest.mark.parametrize(
    "options",
    [{"client.optimizer": "adamw", "client.clip_norm": 0.1}, {"client.weight_decay": 0.1}],
)
def test_all_back_ends_agree_on_a_rule_and_a_stopping_test_on_a_part(options, run):
    def how(cohort, z):
        scales = 1 + cohort.clients[:, None].to(z)

        def rule(step):
            return step.gradient(step.parameters + step.gradient()) / scales[step.rows]

        lengths = 1 + 2 * cohort.clients[:, None]  # not in the order of the sizes
        u = cohort.descend(z, rule=rule, part=~Part("0.bias"), steps=lengths)
        return cohort.descend(u, part=Part.head(), tolerance=0.9, epochs=5)

    loop, *others = (
        run(
            BATCHES | options | {"runtime.backend": backend},
            model=network(nn.Dropout(0.2)),
            data=DATA,
            strategy=descending(how),
        )
        for backend in BACKENDS
    )
    for other in others:
        assert_close(other.model.state_dict(), loop.model.state_dict(), 1e-9)
        assert other.summary["gradient_evaluations"] == loop.summary["gradient_evaluations"]
        assert other.metrics[-1]["local_loss"] == pytest.approx(loop.metrics[-1]["local_loss"])


@pytest.mark.parametrize("backend", ["loop", "vmap"])
def test_a_rule_updates_statistics_once_and_counts_each_gradient(backend, run):
    def rule(step):
        first = step.gradient()
        step.gradient(step.parameters + 1)
        return first

    given = {"model": network(nn.BatchNorm1d(4)), "data": DATA}
    keys = BATCHES | {"runtime.backend": backend}
    result = run(keys, strategy=descending(lambda c, z: c.descend(z, rule=rule)), **given)
    plain = run(keys, **given)
    assert_close(result.model.state_dict(), plain.model.state_dict())
    assert result.summary["gradient_evaluations"] == 2 * plain.summary["gradient_evaluations"]


@NEEDS_NEW_VMAP
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loss_sees_the_batch_features_and_another_model(backend, run, caplog):
    model = network()

    def how(cohort, z):
        teachers = z * (2 + cohort.clients[:, None])

        def loss(batch):
            own, teacher = batch.forward(), batch.forward(teachers[batch.row])
            distilled = (own.outputs - teacher.outputs).square().mean() / len(batch.targets)
            return own.loss + distilled + (own.features * batch.inputs[:, :4]).mean()

        return cohort.descend(z, loss=loss)

    def plain(client):
        inputs = CLIENTS[client][0]
        taught = at(model, vector(model) * (2 + client))(inputs).detach()

        def extra(module):
            distilled = (module(inputs) - taught).square().mean() / len(inputs)
            return distilled + (module[:2](inputs) * inputs[:, :4]).mean()

        return trained(copy.deepcopy(model), client, extra=extra)

    keys = ONE_ROUND | {"runtime.backend": backend}
    result = run(keys, model=model, data=DATA, strategy=descending(how))
    assert_close(result.model.state_dict(), averaged(map(plain, range(4))))
    assert "one at a time" not in caplog.text


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda loss: 2 if loss > 1 else 1, "not known to be exact"),
        (lambda loss: np.random.rand(), "draws random numbers"),
    ],
)
def test_a_loss_that_vmap_cannot_take_gets_the_loops_answer(factor, reason, run, caplog):
    def loss(batch):
        return (own := batch.forward().loss) * factor(own)

    given = {"model": network(), "data": DATA}
    given["strategy"] = descending(lambda cohort, z: cohort.descend(z, loss=loss))
    fast, loop = run(BATCHES, **given), run(BATCHES | {"runtime.backend": "loop"}, **given)
    assert_close(fast.model.state_dict(), loop.model.state_dict(), 0)
    assert caplog.text.count(reason) == 1


def test_a_pasted_loop_gives_what_the_engine_would_and_resumes(run):
    def pasted(module, loader, row):
        assert isinstance(loader, DataLoader)
        assert len(loader) == -(-len(loader.dataset) // 4)
        assert loader.dataset[0][0].shape == (5,)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.2, momentum=0.5)
        for _ in range(2):
            for inputs, labels in loader:
                optimizer.zero_grad()
                cross_entropy(module(inputs), labels).backward()
                optimizer.step()

    given = {"model": network(nn.LayerNorm(4)), "data": DATA}
    strategy = descending(lambda cohort, z: cohort.train(z, pasted))
    own, engine = (
        run(BATCHES, strategy=strategy, **given),
        run(BATCHES | {"client.momentum": 0.5}, **given),
    )
    assert_close(own.model.state_dict(), engine.model.state_dict())
    assert own.summary["gradient_evaluations"] == 2 * 2 * sum(SIZES)

    given["model"] = network(nn.AlphaDropout(0.3))
    stopped = run(BATCHES, strategy=strategy, stop_after=1, **given)
    resume(stopped.folder, strategy=strategy, quiet=True, **given)
    assert_identical(stopped.folder, run(BATCHES, strategy=strategy, **given).folder)


def test_a_loop_that_changes_a_frozen_weight_is_stopped(run):
    model = network()
    model[0].requires_grad_(False)
    strategy = descending(lambda c, z: c.train(z, lambda module, *_: module[0].bias.data.add_(1)))
    with pytest.raises(RunError, match=r"changed '0\.bias', which is frozen"):
        run(ONE_ROUND, model=model, data=DATA, strategy=strategy)


@pytest.mark.cpu
def test_each_clients_loss_at_a_model_of_its_own(run):
    model = network()

    def how(cohort, z):
        points = z * (1 + cohort.clients[:, None])
        wanted = [
            cross_entropy(at(model, point)(CLIENTS[client][0]), CLIENTS[client][1]).item()
            for client, point in zip(cohort.clients, points, strict=True)
        ]
        assert cohort.loss(points)[:, 0].tolist() == pytest.approx(wanted, abs=1e-12)
        return cohort.descend(z, epochs=0)

    for backend in ("loop", "compiled"):
        keys = ONE_ROUND | {"runtime.backend": backend}
        result = run(keys, model=model, data=DATA, strategy=descending(how))
        assert result.summary["criterion_evaluations"] == sum(SIZES)
        assert_close(vector(result.model), vector(model), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"part": Part("fc")}, "'fc' matches nothing in the model. Its layers are 0, 2"),
        ({"epochs": 1, "steps": 1}, "either epochs or steps"),
        ({"rule": lambda step: step.gradient()[:, :2]}, "like step.parameters"),
        ({"rule": lambda step: step.parameters.mul_(2)}, "in place"),
        ({"loss": lambda batch: batch.forward().outputs}, "one number"),
        ({"loss": lambda batch: batch.forward(layer="body").loss}, "no layer 'body'"),
        ({"loss": lambda batch: batch.forward().loss, "tolerance": 0.5}, "leave out loss"),
    ],
)
def test_a_mistake_is_named(options, message, run):
    strategy = descending(lambda cohort, z: cohort.descend(z, **options))
    with pytest.raises((InputError, RunError), match=message):
        run(ONE_ROUND, model=network(), data=DATA, strategy=strategy)
