import copy
import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from safetensors.torch import load_file
from torch import nn

import fedsim
from fedsim import InputError
from fedsim.training.backends.private.mechanism import DPSGD
from fedsim.training.noise import FRESH_NOISE, NoiseSource, SecretNoise, SeededNoise

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:opacus", "ignore:Full backward hook")

PRIVATE = {"privacy.unit": "sample", "privacy.noise_multiplier": 1.0, "privacy.clip_norm": 0.5}
PRIVATE["privacy.noise_seed"] = 0
SMALL = {"rounds": 2, "data.train_size": 90, "partition.kind": "quantity", "partition.clients": 4}
SMALL |= PRIVATE


def convolutional(*more):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 12, 3, padding=1), *more, nn.ReLU(), nn.MaxPool2d(2, 1)
    layers += nn.Conv2d(12, 8, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*layers).double()


def weights(result):
    return load_file(result.folder / "model.safetensors")


def client_rows(result):
    with (result.folder / "client-epsilons.csv").open() as file:
        return [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


@pytest.mark.parametrize("backend", ["compiled", "fused", "vmap", "loop"])
def test_the_steps_are_those_of_opacus(backend, run):
    model = convolutional()
    inputs, labels = torch.randn(12, 1, 8, 8).double(), torch.arange(12) % 10
    inputs *= torch.linspace(0.1, 3, 12).view(-1, 1, 1, 1)
    theirs = GradSampleModule(copy.deepcopy(model))
    sgd = torch.optim.SGD(theirs.parameters(), lr=0.3, momentum=0.5, weight_decay=0.01)
    optimizer = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=3, expected_batch_size=12)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(theirs(inputs), labels).backward()
        norms = torch.cat([g.flatten(1) for g in optimizer.grad_samples], dim=1).norm(dim=1)
        optimizer.step()
    assert norms.min() < 3 < norms.max()
    keys = {"rounds": 1, "partition.clients": 1, "runtime.backend": backend}
    keys |= {"data.test_fraction": 0, "data.standardize": False}
    keys["client"] = {"epochs": 3, "batch_size": 12, "lr": 0.3, "momentum": 0.5}
    keys["client"]["weight_decay"] = 0.01
    keys["privacy"] = {"unit": "sample", "noise_multiplier": 0, "clip_norm": 3}
    ours = weights(run(keys, model=model, data=(inputs, labels)))
    torch.testing.assert_close(ours, dict(theirs._module.state_dict()))


@pytest.mark.parametrize(
    ("backend", "more", "keys"),
    [
        ("compiled", [nn.GroupNorm(2, 12), nn.Dropout(0.3)], {"data.augment": ["crop"]}),
        ("compiled", [nn.Dropout(0.3)], {"strategy.name": "fedper", "client.optimizer": "adam"}),
        ("compiled", [], {"strategy.name": "scaffold", "client.batch_size": 1}),
        ("compiled", [], {"strategy.name": "fedadmm-insa", "strategy.criterion": "estimate"}),
        ("fused", [nn.Dropout(0.3)], {"data.augment": ["crop"]}),
        ("fused", [], {"strategy.name": "fedper", "client.optimizer": "adam"}),
        ("fused", [], {"strategy.name": "fedadmm-insa", "strategy.criterion": "estimate"}),
        ("vmap", [nn.GroupNorm(2, 12), nn.Dropout(0.3)], {"strategy.name": "scaffold"}),
        ("vmap", [nn.BatchNorm2d(12).eval()], {"client.batch_size": 1, "client.steps": 9}),
    ],
)
def test_a_batched_back_end_gives_the_loops_model(backend, more, keys, run):
    keys = SMALL | {"client.epochs": 2} | keys
    fast, plain = (
        weights(run(keys | {"runtime.backend": name}, model=convolutional(*more)))
        for name in (backend, "loop")
    )
    torch.testing.assert_close(fast, plain)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 5, padding_idx=0), nn.Linear(5, 3)
        self.gru = nn.GRU(5, 5, batch_first=True)

    def forward(self, tokens):
        return self.head(self.gru(self.embed(tokens))[0].mean(1))


@pytest.mark.parametrize("backend", ["compiled", "fused"])
def test_repeated_tokens_and_shared_weights_are_clipped_as_in_the_loop(backend, run):
    torch.manual_seed(0)
    live = {"model": Bag().double(), "data": (torch.randint(6, (30, 7)), torch.arange(30) % 3)}
    keys = PRIVATE | {"rounds": 1, "partition.clients": 2, "client.batch_size": 4}
    fast, plain = (weights(run(keys | {"runtime.backend": b}, **live)) for b in (backend, "loop"))
    torch.testing.assert_close(fast, plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [1, 2, 15, 16, 17, 33, 5001])
def test_the_kernel_adds_the_noise_of_the_plain_form(width, dtype):
    torch.manual_seed(0)
    source, labels = SecretNoise("ab" * 32), np.arange(3, dtype=np.uint64)
    rows, deviations = torch.randn(3, width, dtype=dtype), 1 + torch.rand(width).double()
    wanted = NoiseSource.add_to(source, rows.clone(), deviations, labels)
    assert torch.equal(source.add_to(rows, deviations, labels), wanted)


def counting(clients=1, samples=400):
    """Sample i has the gradient -100 e_i, so weight i counts the batches that held it."""
    model = nn.Linear(samples, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    data = 100 * torch.eye(samples).double(), torch.full((samples,), 0.5).double()
    keys = {"rounds": 1, "partition.clients": clients, "data.test_fraction": 0}
    keys |= {"data.standardize": False, "client": {"steps": 50, "batch_size": 40, "lr": 40}}
    return keys, {"model": model, "data": data, "loss": lambda outputs, _: -outputs.mean()}


def test_batches_are_poisson_and_the_noise_has_its_deviation(run):
    (keys, live), privacy = counting(), {"unit": "sample", "noise_seed": 0}
    found = [
        weights(run(keys | {"privacy": privacy | {"noise_multiplier": noise}}, **live))
        for noise in (0, 2)
    ]
    counts, noised = (own["weight"][0] for own in found)
    torch.testing.assert_close(counts, counts.round(), atol=1e-5, rtol=0)
    assert counts.mean() == pytest.approx(50 * 0.1, rel=0.06)
    assert counts.var() == pytest.approx(50 * 0.1 * 0.9, rel=0.2)
    assert counts.sum().round() != 50 * 40
    assert (noised - counts).std() == pytest.approx(2 * 50**0.5, rel=0.1)


@pytest.mark.parametrize("secret", [False, True])
def test_every_sample_is_drawn_independently_at_its_rate(secret):
    source = FRESH_NOISE if secret else SeededNoise(0)
    seeds, sizes = np.arange(20_000, dtype=np.uint64), np.full((20_000, 1), 7)
    places = DPSGD(1, 1, source)._poisson_places(seeds, sizes, np.full_like(sizes, 2))
    drawn = (places[:, :, None] == np.arange(7)).any(axis=1)
    assert drawn.mean(axis=0) == pytest.approx(np.full(7, 2 / 7), abs=0.02)
    assert np.corrcoef(drawn.T) == pytest.approx(np.eye(7), abs=0.045)
    again = DPSGD(1, 1, source)._poisson_places(seeds, sizes, np.full_like(sizes, 2))
    assert np.array_equal(places, again) != secret


def test_each_clients_epsilon_is_that_of_opacus_and_survives_a_resume(run):
    keys = SMALL | {"data.train_size": 1200, "partition.min_samples": 100, "rounds": 4}
    keys |= {"server.clients_per_round": 2, "server.log_clients": False, "client.batch_size": 20}
    result = run(keys)
    rows = client_rows(result)
    assert len({row["epsilon"] for row in rows}) > 2
    assert sum(row["steps"] for row in rows) == sum(row["local_steps"] for row in result.metrics)
    for row in rows:
        accountant = RDPAccountant()
        accountant.history = [(1.0, 20 / row["samples"], int(row["steps"]))] * bool(row["steps"])
        assert row["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), rel=0.01)
    assert result.summary["epsilon"] == max(row["epsilon"] for row in rows)
    resumed = fedsim.resume(run(keys, stop_after=2).folder, quiet=True)
    assert client_rows(resumed) == rows
    torch.testing.assert_close(weights(resumed), weights(result), atol=0, rtol=0)


def test_a_target_epsilon_holds_for_the_most_exposed_client(run):
    result = run(SMALL | {"privacy.noise_multiplier": None, "privacy.epsilon": 3})
    noise, spent = result.summary["privacy"]["noise_multiplier"], []
    for row in client_rows(result):
        accountant = RDPAccountant()
        accountant.history = [(noise, row["rate"], int(row["steps"]))]
        spent.append(accountant.get_epsilon(1e-5))
    assert max(spent) == pytest.approx(3, rel=0.01)
    assert "local_loss" not in result.metrics[-1]


class Fragile(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2).double()

    def forward(self, inputs):
        """Finite for a negative input, where its gradient is not."""
        outputs = self.layer(inputs)
        return outputs + torch.where(inputs < 0, 0, inputs.sqrt() * outputs[:, :1])[:, :2]


@pytest.mark.parametrize("backend", ["compiled", "fused", "vmap", "loop"])
def test_a_sample_without_a_finite_gradient_counts_as_zero(backend, run):
    torch.manual_seed(0)
    model, inputs, labels = Fragile(), torch.rand(400, 3).double(), torch.arange(400) % 2
    keys = PRIVATE | {"rounds": 1, "partition.clients": 1, "runtime.backend": backend}
    keys |= {"data.test_fraction": 0, "data.standardize": False, "client.batch_size": 400}
    keys["privacy.noise_multiplier"] = 0
    inputs[217] = -1
    with_it = weights(run(keys, model=model, data=(inputs, labels)))
    others = torch.arange(400) != 217
    keys["client.lr"] = 0.05 * 399 / 400
    without = weights(run(keys, model=model, data=(inputs[others], labels[others])))
    torch.testing.assert_close(with_it, without)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.name": "resnet", "model.depth": 8}, "Replace BatchNorm with GroupNorm"),
        ({"strategy.name": "fedadmm-insa"}, 'criterion = "estimate"'),
        ({"strategy.name": "moon"}, "a loss, a rule or a loop of its own"),
        ({"strategy.name": "fedsam"}, "a loss, a rule or a loop of its own"),
        ({"strategy.name": "ditto"}, "trains more than once a round"),
        ({"strategy.name": "power-of-choice"}, "polls its clients"),
        ({"privacy.noise_at": "server"}, "Leave privacy.noise_at out"),
        ({"incentive": {}}, "which efforts would change"),
    ],
)
def test_what_the_ledger_would_not_cover_is_refused_before_any_file(keys, message, run):
    with pytest.raises(InputError, match=message):
        run(SMALL | keys, out="out")
    assert not Path("out").exists()


def test_a_strategy_cannot_take_more_steps_than_were_charged(run):
    class Eager(fedsim.Strategy):
        def train(self, cohort, z):
            return fedsim.Update({"delta": cohort.descend(z, epochs=3) - z})

        def aggregate(self, server, replies):
            return fedsim.Aggregate(server.model + replies.mean("delta"))

    with pytest.raises(InputError, match="more steps than"):
        run(SMALL, strategy=Eager())


@pytest.mark.slow
def test_opacus_mnist_example_is_reproduced(run, reference_data):
    result = run({"data.path": reference_data / "mnist"}, "dp-sgd-mnist")
    assert result.summary["epsilon"] == pytest.approx(0.9220, abs=1e-4)
    assert result.summary["test_accuracy"] == pytest.approx(0.9463, abs=3 * 0.0034)
