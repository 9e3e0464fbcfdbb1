"""Personalised methods, against closed forms and plain loops."""

import copy

import pytest
import torch
from federations import (
    DATA,
    FULL,
    SIZES,
    assert_close,
    averaged,
    network,
    pooled_loss,
    trained,
    vector,
)
from fedsim.strategies.fedprox import FedProx
from fedsim.strategies.ifca import IFCA
from safetensors.torch import load_file
from support import QUADRATIC, Point, checkpoint, quadratics
from torch import nn

from fedsim import Part, PartialStrategy

PARTS = {"partition.test_fraction": 0.5}
HEAVY = {"client.momentum": 0.9, "client.weight_decay": 0.1}


def with_kept(model, kept, train):
    """Two rounds in which each client keeps the layers whose names start so."""
    own, shared = (
        [copy.deepcopy(model) for _ in SIZES],
        [n for n in model.state_dict() if not n.startswith(kept)],
    )
    for _ in range(2):
        mean = averaged([train(module, client) for client, module in enumerate(own)], shared)
        for module in own:
            module.load_state_dict(mean, strict=False)
    return own


def assert_served_by(result, own):
    """The saved model under each client's kept tensors."""
    kept = load_file(result.folder / "clients.safetensors")
    for client, module in enumerate(own):
        found = result.model.state_dict() | {name: rows[client] for name, rows in kept.items()}
        assert_close(found, module.state_dict())
    assert result.summary["train_loss"] == pytest.approx(pooled_loss(own))


@pytest.mark.parametrize("backend", ["loop", "compiled"])
def test_fedper_and_fedrep(backend, run):
    def together(module, client):
        return trained(module, client, momentum=0.9, weight_decay=0.1)

    def in_phases(module, client):
        for layer, steps in ((module[2], 3), (module[0], 2)):
            trained(module, client, steps, [*layer.parameters()], momentum=0.9, weight_decay=0.1)
        return module

    model, keys = network(), FULL | HEAVY | {"runtime.backend": backend}
    methods = [({"name": "fedper"}, together), ({"name": "fedrep", "head_epochs": 3}, in_phases)]
    for strategy, train in methods:
        result = run(keys, {"strategy": strategy}, model=model, data=DATA)
        assert_served_by(result, with_kept(model, "2.", train))
        assert result.metrics[0]["bytes_up"] == result.metrics[0]["bytes_down"] == 4 * 8 * 24


def test_fedper_without_a_body_is_local_training(run):
    model, keys = network(), FULL | {"strategy.name": "fedper", "strategy.head": ["*"]}
    assert_served_by(run(keys, model=model, data=DATA), with_kept(model, "", trained))


def test_the_head_is_the_layer_that_is_called_last(run):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.first = nn.Linear(4, 3), nn.Linear(5, 4)

        def forward(self, x):
            return self.last(self.first(x).tanh())

    folder = run(FULL | {"strategy.name": "fedper"}, model=Backwards(), data=DATA).folder
    assert load_file(folder / "clients.safetensors").keys() == {"last.weight", "last.bias"}


@pytest.mark.parametrize("backend", ["loop", "vmap"])
def test_fedbn_finds_layers_by_class_and_sends_none_of_them(backend, run):
    model = network(nn.Sequential(nn.Identity(), nn.BatchNorm1d(4)))
    keys = FULL | {"strategy.name": "fedbn", "runtime.backend": backend}
    result = run(keys, model=model, data=DATA)
    assert_served_by(result, with_kept(model, "1.", trained))
    assert_close(result.model[1].state_dict(), model[1].state_dict(), 0)
    assert result.metrics[0]["bytes_up"] == result.metrics[0]["bytes_down"] == 4 * 8 * (24 + 15)


@pytest.mark.parametrize("backend", ["loop", "compiled"])
def test_any_method_can_keep_a_part_and_its_pull_leaves_that_alone(backend, run):
    class Both(PartialStrategy, FedProx):
        def kept_part(self):
            return Part("0.bias", "2.weight")

    def pulled(module, client):
        shared = module[0].weight, module[2].bias
        pairs = [(value, value.detach().clone()) for value in shared]
        return trained(
            module, client, extra=lambda _: sum((a - b).square().sum() for a, b in pairs)
        )

    model = network()
    result = run(FULL | {"runtime.backend": backend}, model=model, data=DATA, strategy=Both(mu=2))
    assert_served_by(result, with_kept(model, ("0.bias", "2.weight"), pulled))


def test_dittos_shared_model_is_fedavgs_bit_for_bit(run):
    keys = FULL | PARTS | {"client.batch_size": 2, "server.clients_per_round": 3}
    given = {"model": network(nn.BatchNorm1d(4), nn.Dropout(0.1)), "data": DATA}
    fedavg = run(keys, **given)
    for name in ("ditto", "fedavg-finetune"):
        result = run(keys | {"strategy.name": name}, **given)
        assert_close(result.model.state_dict(), fedavg.model.state_dict(), 0)
        assert result.summary["bytes_up"] == fedavg.summary["bytes_up"]


def test_dittos_personal_models_have_their_own_statistics(run):
    model = network(nn.BatchNorm1d(4))
    z, own = copy.deepcopy(model), [copy.deepcopy(model) for _ in SIZES]
    for _ in range(2):

        def pull(module, anchor=vector(z)):  # noqa: B008
            return (nn.utils.parameters_to_vector(module.parameters()) - anchor).square().sum() / 2

        own = [trained(module, client, extra=pull) for client, module in enumerate(own)]
        z.load_state_dict(averaged([trained(copy.deepcopy(z), client) for client in range(4)]))
    state = checkpoint(run(FULL | {"strategy.name": "ditto"}, model=model, data=DATA).folder)
    assert_close(state["client/model"], torch.stack([vector(module) for module in own]))
    assert_close(state["client/buffers"][:, :4], torch.stack([m[1].running_mean for m in own]))


def test_ditto_settles_between_the_client_and_the_server(run):
    """z is 2, and client 2 never trains, so z serves it."""
    keys = QUADRATIC | PARTS | {"strategy.name": "ditto", "strategy.strength": 3, "rounds": 3}
    keys |= {"client.epochs": 80, "client.lr": 0.3, "server.cohorts": [[0, 1]]}
    result = run(keys, model=Point(), data=quadratics([0, 4, 7], [2, 2, 2]))
    errors = torch.tensor([1.5, 1.5, 5])
    assert result.summary["personal_loss"] == pytest.approx(errors.square().mean() / 2)


def test_fine_tuning_takes_its_steps_from_z_for_the_score_alone(run):
    keys = QUADRATIC | PARTS | {"strategy.name": "fedavg-finetune", "client.lr": 0.25}
    for epochs in (0, 3):
        result = run(
            keys | {"strategy.epochs": epochs}, model=Point(), data=quadratics([0, 4], [2, 2])
        )
        errors = 0.75**epochs * torch.tensor([0.5, 3.5])
        assert (result.model.x.item(), result.summary["local_steps"]) == (0.5, 2)
        assert result.summary["personal_loss"] == pytest.approx(errors.square().mean() / 2)


def test_ifca_finds_the_clusters_and_leaves_an_unchosen_model(run):
    class Given(IFCA):
        def server_state(self, federation):
            return super().server_state(federation) | {
                "models": torch.tensor([[9.0], [50.0]]).double()
            }

    keys = QUADRATIC | PARTS | {"client.lr": 1}
    data = quadratics([0, 0.2, 10, 10.2], [2] * 4)
    result = run(keys, model=Point(1.0), data=data, strategy=Given(clusters=3))
    others = checkpoint(result.folder)["server/models"][:, 0].tolist()
    assert [result.model.x.item(), *others] == pytest.approx([0.1, 10.1, 50])
    assert result.summary["personal_loss"] == pytest.approx(0.1**2 / 2)
    assert result.summary["bytes_down"] == 4 * 3 * 8


def test_ifcas_models_start_apart(run):
    """Half of the clients have the opposite labels, which one model cannot serve."""
    inputs = torch.randn(400, 5, generator=torch.Generator().manual_seed(0))
    owners = torch.arange(400) // 40
    data = {"train": (inputs, ((inputs[:, 0] > 0) ^ (owners < 5)).long()), "client": owners}
    keys = {"partition.kind": "column", "data.test_fraction": 0, "rounds": 10} | PARTS
    result = run(keys | {"strategy.name": "ifca", "client.lr": 0.3}, data=data)
    assert result.metrics[-1]["clusters"] == 2
    assert result.summary["personal_accuracy"] > 0.9
