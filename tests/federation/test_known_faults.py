"""Mistakes that federated tools have shipped, each with the right value."""

import gc
import json
import tracemalloc

import pytest
import torch
from fedsim.strategies.fedavg import FedAvg
from safetensors.torch import load_file
from support import OWN_CLIENTS, QUADRATIC, Point, blobs, by_client, quadratics, weights
from torch import nn

import fedsim
from fedsim.experiments.scenario.sections import STRATEGY


class Fingerprints(FedAvg):
    def train(self, cohort, z):
        delta = super().train(cohort, z).send["delta"]
        return fedsim.Update({"delta": delta}, log={"norm": delta.norm(dim=1)})


def normalised(momentum=0.1):
    return nn.Sequential(nn.BatchNorm1d(1, momentum=momentum), nn.Linear(1, 1)).double()


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "fedadmm-insa", "isgd", "flwr:FedAvg"])
def test_the_batch_counter_stays_a_scalar_integer(strategy, run):
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    keys = {"strategy.name": strategy, "rounds": 2, "partition.clients": 3, "data.test_fraction": 0}
    counter = weights(run(keys, model=model, data=blobs()).folder)["1.num_batches_tracked"]
    assert (counter.dtype, counter.shape, counter.item()) == (torch.int64, (), 6)


def test_running_means_are_averaged_by_samples(run):
    inputs = [torch.zeros(2, 1), torch.full((6, 1), 4.0)]
    data = by_client(inputs, [torch.zeros(2), torch.zeros(6)])
    assert run(QUADRATIC, model=normalised(1.0), data=data).model[0].running_mean.item() == 3


def test_clients_with_their_own_models_have_their_own_buffers(run):
    data = by_client(
        [torch.full((2, 1), 8.0), torch.full((6, 1), 4.0)], [torch.ones(2), torch.ones(6)]
    )
    keys = QUADRATIC | {"strategy.name": "local-only", "rounds": 2}
    folder = run(keys, model=normalised(0.5), data=data).folder
    assert load_file(folder / "clients.safetensors")["0.running_mean"].tolist() == [[6], [3]]


def test_buffers_bypass_the_server_optimiser(run):
    data = by_client([torch.tensor([[-1.0], [1.0]]).double() * 0.05**0.5], [torch.zeros(2)])
    keys = QUADRATIC | {"strategy.name": "fedavgm", "strategy.server_lr": 2}
    result = run(keys, model=normalised(1.0), data=data)
    assert result.model[0].running_var.item() == pytest.approx(0.1)


def test_constant_buffers_stay_exact_even_if_infinite(run):
    model = nn.Linear(5, 3)
    model.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
    model.register_buffer("flags", torch.tensor([True, False]))
    saved = weights(run({"rounds": 2, "partition.clients": 7}, model=model, data=blobs()).folder)
    assert torch.equal(saved["mask"], model.mask)
    assert torch.equal(saved["flags"], model.flags)


@pytest.mark.parametrize("strategy", ["fedavg", "fedadmm-insa", "langevin-nonreversible"])
def test_a_frozen_layer_stays_bit_identical(strategy, run):
    model = nn.Sequential(nn.Linear(5, 4).requires_grad_(False), nn.Linear(4, 3))
    keys = {"strategy.name": strategy, "client.weight_decay": 0.1, "rounds": 2}
    saved = weights(run(keys, model=model, data=blobs()).folder)
    assert torch.equal(saved["0.weight"], model[0].weight)
    assert not torch.equal(saved["1.weight"], model[1].weight)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(4, 3), nn.Linear(3, 4, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).mean(dim=1))


def test_tied_weights_get_one_update_and_stay_tied(run):
    model, data = Tied().double(), (torch.tensor([[0, 1], [2, 3], [1, 1]]), torch.tensor([1, 2, 3]))
    keys = {"rounds": 2, "partition.clients": 1, "data.test_fraction": 0, "client.clip_norm": 0.01}
    stopped = run(keys, model=model, data=data, stop_after=1)
    result = fedsim.resume(stopped.folder, model=model, data=data, quiet=True)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(2):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(data[0]), data[1]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimiser.step()
    torch.testing.assert_close(weights(result.folder), model.state_dict(), rtol=0, atol=1e-12)
    assert result.model.head.weight is result.model.embedding.weight


def test_a_thousand_bfloat16_clients_that_hold_one_average_to_one(run):
    model = Point(0.0, torch.bfloat16)
    result = run(QUADRATIC | {"client.lr": 1}, model=model, data=quadratics([1.0] * 1000))
    saved = weights(result.folder)["x"]
    assert (saved.dtype, saved.item(), result.model.x.item()) == (torch.bfloat16, 1, 1)


def test_an_empty_client_has_no_weight_and_tiny_ones_train(run):
    data = quadratics([100.0, 4.0, 8.0], sizes=[1, 1, 3])
    # Holding out sample 0 leaves client 0 in the federation with nothing.
    seed = next(
        seed
        for seed in range(99)
        if fedsim.core.randomness.choose(1, 5, seed, "hold out test") == [0]
    )
    keys = {"client.batch_size": 32, "client.lr": 1, "data.test_fraction": 0.2, "seed": seed}
    result = run(QUADRATIC | keys, model=Point(), data=data)
    assert result.model.x.item() == (4 + 3 * 8) / 4
    assert (result.metrics[0]["cohort"], result.metrics[0]["local_epochs"]) == (2, 2)
    only_empty = run(QUADRATIC | keys | {"server.cohorts": [[0]]}, model=Point(), data=data)
    assert (only_empty.summary["status"], only_empty.model.x.item()) == ("completed", 0)


@pytest.mark.parametrize("backend", ["loop", "vmap"])
def test_a_last_batch_of_one_trains_on_running_statistics(backend, run):
    keys = OWN_CLIENTS | {"rounds": 1, "client.batch_size": 32, "runtime.backend": backend}
    result = run(keys, model=normalised(), data=by_client([torch.randn(33, 1)], [torch.randn(33)]))
    assert (result.metrics[0]["local_steps"], result.metrics[0]["gradient_evaluations"]) == (2, 33)
    assert result.model[0].num_batches_tracked == 1


@pytest.mark.parametrize("centres", [[2.0, 3.0, 0.0], [0.0, 2.0, 3.0], [3.0, 0.0, 2.0]])
def test_clients_do_not_start_from_each_others_models(centres, run):
    model, data = Point(1.0), quadratics(centres)
    result = run(QUADRATIC | {"client.lr": 1}, model=model, data=data)
    assert result.model.x.item() == pytest.approx(5 / 3, abs=1e-15)
    assert (model.x.item(), data["train"][1].tolist()) == (1, centres)


def test_adams_state_does_not_leak_between_clients(run):
    keys = {"rounds": 1, "client.optimizer": "adam", "server.log_clients": True}
    norms = [
        run(
            keys | {"server.cohorts": [cohort], "runtime.backend": "loop"}, strategy=Fingerprints()
        ).metrics[0]["clients"]["norm"][-1]
        for cohort in ([0, 1], [1])
    ]
    assert norms[0] == norms[1]


def test_metrics_are_pooled_over_samples_not_clients(run):
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([9.0, 0.0])})
    labels = [torch.zeros(1).long(), torch.ones(32).long()]
    data = by_client([torch.zeros(1, 1), torch.zeros(32, 1)], labels)
    result = run(OWN_CLIENTS | {"rounds": 1, "client.lr": 1e-9}, model=model, data=data)
    assert result.summary["train_accuracy"] == 1 / 33


def spoiling(target):
    def loss(outputs, targets):
        return ((outputs - targets).square() / 2 * (targets - target) / (targets - target)).mean()

    return loss


def test_an_update_that_is_not_finite_is_rejected_and_logged(run, caplog):
    data = quadratics([1.0, 9.0, 3.0])
    keys = QUADRATIC | {"client.lr": 1, "data.test_fraction": 0}
    data["test"] = (torch.zeros(1, 1), torch.zeros(1))
    result = run(keys, model=Point(), data=data, loss=spoiling(9.0))
    assert result.model.x.item() == 2
    assert (result.metrics[0]["rejected"], result.summary["rejected_updates"]) == ([1], 1)
    assert "from client 1" in caplog.text


def test_if_no_update_is_finite_the_model_stays_and_the_run_says_so(run, tmp_path):
    with pytest.raises(fedsim.RunError, match="diverged in round 1"):
        run(QUADRATIC, model=Point(0.5), data=quadratics([9.0]), loss=spoiling(9.0), out="run")
    assert weights("run")["x"].item() == 0.5
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "diverged"


@pytest.mark.slow
def test_memory_is_flat_over_500_rounds(run):
    readings = {}

    class Measuring(STRATEGY.resolve("fedadmm-insa")):
        def aggregate(self, server, replies):
            if server.round in (100, 500):
                gc.collect()
                tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
                readings[server.round] = tensors, tracemalloc.get_traced_memory()[0]
            if server.round == 99:
                tracemalloc.start()
            return super().aggregate(server, replies)

    keys = {"rounds": 500, "partition.clients": 3, "client.batch_size": "full"}
    try:
        run(keys | {"server.evaluate_every": 0}, data=blobs(), strategy=Measuring())
    finally:
        tracemalloc.stop()
    assert readings[500][0] <= readings[100][0]
    assert readings[500][1] - readings[100][1] < 200_000
