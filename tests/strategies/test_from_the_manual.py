"""FedDF and FedProto as the manual prints them, and the parts of the interface that they show."""

import copy

import pytest
import torch
from fedsim.strategies.fedavg import FedAvg
from safetensors.torch import load_file
from support import assert_identical, blobs, checkpoint, invoke, write_from_the_manual
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fedsim

INPUTS, LABELS = blobs(70)
INPUTS = INPUTS.double()
OWNERS = torch.tensor([0] * 8 + [1] * 12 + [2] * 20)
LABELS[:8] %= 2  # client 0 lacks a class
CLIENTS = [(INPUTS[:40][own], LABELS[:40][own]) for own in (torch.eq(OWNERS, c) for c in range(3))]
SERVER = INPUTS[40:60], LABELS[40:60]
DATA = {"train": (INPUTS[:40], LABELS[:40]), "test": (INPUTS[60:], LABELS[60:]), "client": OWNERS}
KEYS = {"rounds": 3, "partition.kind": "column", "runtime.backend": "loop"}
KEYS |= {"client.batch_size": "full", "client.epochs": 2, "client.lr": 0.1}


def network(middle=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), middle(), nn.Linear(4, 3)).double()


def normalised():
    return network(lambda: nn.BatchNorm1d(4))


def printed(name):
    write_from_the_manual(name.lower())
    return KEYS | {"strategy.name": f"{name.lower()}.py:{name}"}


def train(model, optimizer, steps, loss, *arguments):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model, *arguments).backward()
        optimizer.step()
    return model


def cross_entropy(model, inputs, labels):
    return functional.cross_entropy(model(inputs), labels)


def plain_feddf():
    def distillation(student, wanted):
        return (wanted * (wanted.log() - student(SERVER[0]).log_softmax(1))).sum(1).mean()

    model = network()
    for _ in range(3):
        models = [copy.deepcopy(model) for _ in CLIENTS]
        for own, samples in zip(models, CLIENTS, strict=True):
            train(own, torch.optim.SGD(own.parameters(), 0.1), 2, cross_entropy, *samples)
        vectors = torch.stack([parameters_to_vector(own.parameters()) for own in models])
        vector_to_parameters(OWNERS.bincount().double() / 40 @ vectors, model.parameters())
        wanted = (sum(own(SERVER[0]) for own in models) / 3).softmax(1).detach()
        train(model, torch.optim.Adam(model.parameters(), 0.001), 4, distillation, wanted)
    return model


def test_feddf_is_the_plain_loop_also_after_a_resume(run):
    keys = printed("FedDF") | {"strategy.steps": 4}
    given = {"model": network(), "data": DATA | {"server": (SERVER[0], 0 * SERVER[1])}}
    resumed = fedsim.resume(run(keys, stop_after=1, **given).folder, quiet=True, **given)
    torch.testing.assert_close(
        resumed.model.state_dict(), plain_feddf().state_dict(), rtol=0, atol=1e-9
    )
    assert not any(name.startswith("server") for name in resumed.metrics[-1])


def plain_fedproto():
    def loss(model, inputs, labels, prototypes):
        features = model[:2](inputs)
        pull = 0 if prototypes is None else functional.mse_loss(features, prototypes[labels])
        return functional.cross_entropy(model[2](features), labels) + pull

    models, prototypes = [normalised() for _ in CLIENTS], None
    for _ in range(3):
        for own, samples in zip(models, CLIENTS, strict=True):
            train(
                own.train(), torch.optim.SGD(own.parameters(), 0.1), 2, loss, *samples, prototypes
            )
        pairs = zip(models, CLIENTS, strict=True)
        features = torch.cat([own.eval()[:2](inputs) for own, (inputs, _) in pairs]).detach()
        prototypes = torch.stack([features[LABELS[:40] == k].mean(0) for k in range(3)])
    return models, prototypes


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"client.evaluation_batch_size": 7}, 1e-10),
        pytest.param({"runtime.backend": "compiled"}, 1e-10, marks=pytest.mark.slow),
        pytest.param({"runtime.backend": "vmap"}, 1e-10, marks=pytest.mark.slow),
        ({"server.secure_aggregation": True}, 1e-5),
    ],
)
def test_fedproto_is_the_plain_loop(keys, tolerance, run):
    result = run(printed("FedProto") | keys, model=normalised(), data=DATA)
    models, prototypes = plain_fedproto()
    found = checkpoint(result.folder)["server/prototypes"]
    torch.testing.assert_close(found, prototypes, rtol=0, atol=tolerance)
    for name, rows in load_file(result.folder / "clients.safetensors").items():
        wanted = torch.stack([own.state_dict()[name] for own in models])
        torch.testing.assert_close(rows, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "privacy", [{"noise_at": "client"}, {"noise_at": "server"}, {"unit": "sample"}], ids=str
)
def test_prototypes_do_not_pass_privacy(privacy, run):
    keys = {f"privacy.{key}": value for key, value in privacy.items()}
    with pytest.raises(fedsim.InputError, match="not cover"):
        run(
            printed("FedProto") | keys | {"privacy.noise_multiplier": 1}, model=network(), data=DATA
        )


class Leaky(FedAvg):
    def train(self, cohort, z):
        inputs = cohort.evaluate(z, lambda batch: 1e6 * batch.inputs.sum())
        return fedsim.Update({"delta": inputs[:, None] + 0 * z}, log={"inputs": inputs})


def test_with_noise_at_the_server_a_forward_pass_leaves_only_clipped(run):
    keys = {"rounds": 1, "privacy.noise_at": "server", "privacy.noise_multiplier": 0}
    result = run(
        KEYS | keys | {"privacy.clip_norm": 0.1}, model=network(), data=DATA, strategy=Leaky()
    )
    before, after = (parameters_to_vector(own.parameters()) for own in (network(), result.model))
    assert 0 < (after - before).norm() <= 0.1 + 1e-9
    assert "inputs" not in result.metrics[0]


class LowestLoss(FedAvg):
    """A defence by validation."""

    single_updates = True
    uses_server_samples = True

    def aggregate(self, server, replies):
        own, models = server.as_client(), server.model + replies.each("delta")
        losses = torch.cat([own.loss(model) for model in models])
        return fedsim.Aggregate(models[losses.argmin()], log={"lowest": losses.min()})


def test_the_server_scores_the_clients_models_on_its_own_samples_with_the_merged_buffers(run):
    data = DATA | {"server": SERVER}
    result = run(KEYS, model=normalised(), data=data, strategy=LowestLoss())
    assert result.metrics[-1]["lowest"] == pytest.approx(
        cross_entropy(result.model, *SERVER).item()
    )


class Listing(FedAvg):
    """Notes which inputs each side has, where input k is the k-th unit vector."""

    uses_server_samples = True

    def train(self, cohort, z):
        return fedsim.Update({"seen": cohort.evaluate(z, lambda batch: batch.inputs.sum(0))})

    def aggregate(self, server, replies):
        own = server.as_client().evaluate(server.model, lambda batch: batch.inputs.sum(0))
        return fedsim.Aggregate(server.model, {"own": own[0], "clients": replies.mean("seen")})


def test_the_servers_fraction_is_no_clients_and_no_test_or_validation_sample(run):
    keys = {"rounds": 1, "partition.clients": 1, "runtime.backend": "loop", "model.name": "linear"}
    keys |= {"data.validation_fraction": 0.25, "data.server_fraction": 0.2}
    data, seen = (torch.eye(25), torch.arange(25) % 2), {}
    for fraction in (0.2, 1e-3):
        state = checkpoint(
            run(keys | {"data.server_fraction": fraction}, data=data, strategy=Listing()).folder
        )
        seen[int(state["server/own"].sum())] = (
            state["server/own"] + state["server/clients"]
        ).tolist()
    assert seen[3] == seen[1]
    assert sorted(seen[3]) == [0] * 10 + [1] * 15


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({}, "the server has none"),
        ({"server": (INPUTS[62:66], LABELS[:4])}, 'in the set "test"'),
        ({"server": DATA["train"], "test": None}, 'in the set "test"'),
        ({"server": SERVER, "test_sets": {"other": SERVER}}, 'in the set "other"'),
    ],
)
def test_the_server_never_gets_test_samples(more, message, run):
    with pytest.raises(fedsim.InputError, match=message):
        run(KEYS, model=network(), data=DATA | more, strategy=LowestLoss())


def test_inputs_that_take_few_values_may_recur(run):
    coarse = (INPUTS[:, :1] > 0).double().expand(-1, 5), LABELS
    data = {"train": coarse, "test": coarse, "server": coarse}
    keys = {"rounds": 1, "runtime.backend": "loop"}
    assert run(keys, model=network(), data=data, strategy=LowestLoss()).metrics[0]["lowest"] > 0


def test_devices_give_the_server_no_fraction():
    result = invoke(
        "deploy", "init", "demo", "--server=localhost", "--set=data.server_fraction=0.1"
    )
    assert "none of their samples" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FedDF", "FedProto"])
def test_with_small_batches_a_resumed_run_is_the_unbroken_one(name, run):
    keys = {"strategy.name": printed(name)["strategy.name"], "rounds": 3}
    keys |= {"data.server_fraction": 0.2, "server.clients_per_round": 4}
    resumed = fedsim.resume(run(keys, stop_after=1).folder, quiet=True)
    assert_identical(resumed.folder, run(keys).folder)
