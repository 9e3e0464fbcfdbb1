"""Every back end against `torch.optim`, one client at a time, in float64."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

from fedsim import Cohort, Pull
from fedsim.data.samples import ClientData, Samples
from fedsim.training.backends import base
from fedsim.training.backends.choice import Chooser
from fedsim.training.layout import Layout
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.module_with_loss import ModuleWithLoss
from fedsim.training.probing.traits import find_traits
from fedsim.training.settings import ClientSettings
from fedsim.training.tasks import Classification
from fedsim.training.trainer import Trainer


class Centring(nn.Linear):
    """Mixes a batch's examples without any BatchNorm to give that away."""

    def forward(self, inputs):
        return super().forward(inputs - 0.5 * inputs.mean(dim=0))


def worst_example(outputs, targets):
    return functional.cross_entropy(outputs, targets, reduction="none").max()


def dense():
    layers = nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 5, bias=False), nn.Tanh()
    return nn.Sequential(nn.Sequential(*layers), nn.Linear(5, 5), nn.Sigmoid(), nn.Linear(5, 3))


def normalised():
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def convolutional():
    first = nn.Conv2d(2, 3, (2, 3), padding=(3, 4)), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)
    second = nn.Conv2d(3, 2, 2, stride=(1, 2), padding=1, bias=False), nn.Tanh(), nn.MaxPool2d(2, 1)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(12, 3))


EVERY = "loop", "vmap", "fused", "compiled"
# name: (module, the user's loss, back ends)
CASES = {
    "dense": (dense, None, EVERY),
    "batch norm": (normalised, None, ("loop", "vmap")),
    "convolution": (convolutional, None, EVERY),
    "mixes examples": (lambda: Centring(4, 3), None, ("loop", "vmap")),
    "batch-wide loss": (dense, worst_example, ("loop", "vmap")),
}
CPU = torch.device("cpu")
CHOICES = {}
OPTIMISERS = [
    {},
    {"weight_decay": 0.1},
    {"momentum": 0.8, "weight_decay": 0.05},
    {"clip_norm": 0.3},
    {"optimizer": "adam", "lr": 0.01, "clip_norm": 1.0, "weight_decay": 0.01},
]
VARIANTS = [
    {"momentum": 0.8, "nesterov": True, "weight_decay": 0.05, "clip_norm": 1.0},
    {"optimizer": "adam", "lr": 0.01, "betas": (0.5, 0.7)},
    {"optimizer": "adam", "lr": 0.01, "betas": (0.0, 0.0)},
]


class Setting:
    def __init__(self, case, sizes, **options):
        build, self.user_loss, self.backends = CASES[case]
        self.case = case
        torch.manual_seed(0)
        self.module = build().double()
        self.options = ClientSettings(**{"lr": 0.1} | options)
        owners = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
        shape = (2, 1, 2) if case == "convolution" else (4,)
        inputs = torch.randn(len(owners) + 6, *shape).double()
        self.examples = Samples(inputs[:6], torch.arange(6) % 3)
        samples = Samples(inputs[6:], torch.randint(3, (len(owners),)))
        self.data = ClientData.from_owners(samples, owners, len(sizes))
        self.own = [samples[np.flatnonzero(owners == client)] for client in range(len(sizes))]
        with_loss = ModuleWithLoss(self.module, Classification(self.user_loss))
        traits = find_traits(with_loss, self.examples)
        tensors = dict(self.module.named_parameters()), dict(self.module.named_buffers())
        self.model = Model(with_loss, traits, Layout(*tensors, torch.float64), CPU)
        self.start, self.buffers = self.model.read()

    def training(self, backend, clients, epochs):
        if (key := (self.case, backend)) not in CHOICES:
            CHOICES[key] = Chooser(self.model, self.examples, self.options).choose(backend)
        built = CHOICES[key].build(self.model.copy_to(CPU), self.options)
        assert type(built).__name__.lower() == f"{backend}backend"
        trainer = Trainer(built, self.data, 0)
        epochs = np.array(epochs, dtype=float)
        return LocalTraining(trainer, np.array(clients), epochs, self.buffers, 1, self.options.lr)

    def batches(self, client, epochs):
        """The batches that the engine gives this client when it trains alone."""
        training, seen = self.training("loop", [client], [epochs]), []
        module = training.trainer.model.with_loss
        module.register_forward_pre_hook(lambda _, batch: seen.append(batch))
        Cohort(training, {}, {}).descend(self.start)
        return seen

    def plain_loop(self, client, epochs, extra=lambda u: 0, tolerance=None):
        module, options = copy.deepcopy(self.module), self.options
        if options.optimizer == "adam":
            optimiser = torch.optim.Adam(module.parameters(), options.lr, options.betas)
        else:
            optimiser = torch.optim.SGD(
                module.parameters(), options.lr, options.momentum, nesterov=options.nesterov
            )

        def backward(inputs, targets):
            optimiser.zero_grad()
            u = parameters_to_vector(module.parameters())
            loss = (self.user_loss or functional.cross_entropy)(module(inputs), targets)
            (loss + options.weight_decay / 2 * u.square().sum() + extra(u)).backward()
            return parameters_to_vector(p.grad for p in module.parameters()).norm()

        steps, seen, first = 0, 0, None
        for inputs, targets in self.batches(client, epochs):
            if tolerance is not None and seen % len(self.own[client]) == 0:
                module.eval()
                residual = backward(*self.own[client].tensors)
                first = residual if first is None else first
                if residual <= tolerance * first:
                    break
            module.train(len(inputs) > 1)
            backward(inputs, targets)
            if options.clip_norm:
                clip_grad_norm_(module.parameters(), options.clip_norm)
            optimiser.step()
            steps, seen = steps + 1, seen + len(inputs)
        return module, steps


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@settings(max_examples=20)
@given(
    clients=st.lists(
        st.tuples(st.integers(1, 11), st.sampled_from([0.5, 1, 2.4, 4])), min_size=1, max_size=4
    ),
    batch_size=st.sampled_from([1, 3, 4, "full"]),
    optimiser=st.sampled_from(OPTIMISERS),
    pulled=st.booleans(),
    penalised=st.booleans(),
    tolerance=st.sampled_from([None, 0.6, 0.9]),
)
def test_a_cohort_trains_as_its_clients_would_alone(
    case, clients, batch_size, optimiser, pulled, penalised, tolerance
):
    sizes, epochs = zip(*clients, strict=True)
    setting = Setting(case, sizes, batch_size=batch_size, **optimiser)
    anchors, linear = 0.1 * torch.randn(2, len(sizes), len(setting.start)).double()
    strengths = torch.linspace(0.5, 2, len(sizes)).double()[:, None]
    terms = {"pull": Pull(anchors, strengths), "linear": linear} if pulled else {}
    if penalised:
        terms["penalty"] = lambda u: (strengths * u.cos()).sum(dim=1)

    def extra(client):
        beta = strengths[client, 0]
        return lambda u: (
            pulled * (beta / 2 * (u - anchors[client]).square().sum() + linear[client] @ u)
            + penalised * beta * u.cos().sum()
        )

    expected = [setting.plain_loop(c, epochs[c], extra(c), tolerance) for c in range(len(sizes))]
    for backend in setting.backends:
        training = setting.training(backend, range(len(sizes)), epochs)
        result = Cohort(training, {}, {}).descend(setting.start, tolerance=tolerance, **terms)
        for client, (module, steps) in enumerate(expected):
            assert training.work.steps[client] == steps
            wanted = parameters_to_vector(module.parameters())
            torch.testing.assert_close(result[client], wanted, rtol=1e-8, atol=1e-8)
            for buffer, value in zip(
                training.layout.split_buffers(training.buffers), module.buffers(), strict=True
            ):
                torch.testing.assert_close(buffer[client], value)


@pytest.mark.parametrize("backend", EVERY)
@pytest.mark.parametrize("options", VARIANTS)
def test_nesterov_momentum_and_adams_betas_are_pytorchs(backend, options):
    setting = Setting("dense", [7, 10], batch_size=3, **options)
    result = Cohort(setting.training(backend, [0, 1], [2, 2]), {}, {}).descend(setting.start)
    for client, found in enumerate(result):
        wanted = parameters_to_vector(setting.plain_loop(client, 2)[0].parameters())
        torch.testing.assert_close(found, wanted, rtol=1e-8, atol=1e-8)


def test_each_epoch_is_a_fresh_shuffle_of_the_clients_own_samples():
    setting = Setting("dense", [5, 11], batch_size=4)
    batches = [inputs[:, 0].tolist() for inputs, _ in setting.batches(1, 2)]
    assert [len(batch) for batch in batches] == [4, 4, 3, 4, 4, 3]
    first, second = (np.concatenate(epoch).tolist() for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == sorted(setting.own[1].inputs[:, 0].tolist())
    assert first != second


@pytest.mark.parametrize(("epochs", "steps"), [(0.01, 1), (0.5, 5), (1.26, 13)])
def test_a_fraction_of_an_epoch_is_rounded_to_steps(epochs, steps):
    assert len(Setting("dense", [20], batch_size=2).batches(0, epochs)) == steps


@pytest.mark.parametrize("backend", EVERY)
def test_a_full_gradient_taken_in_slices_is_the_whole_one(backend, monkeypatch):
    monkeypatch.setitem(base.CHUNK_BYTES, "cpu", 1)
    setting = Setting("dense", [2, 11, 7], batch_size=3, weight_decay=0.2)
    cohort = Cohort(setting.training(backend, [0, 1, 2], [1, 1, 1]), {}, {})
    for own, found in zip(setting.own, cohort.gradient(setting.start), strict=True):
        loss = functional.cross_entropy(setting.module(own.inputs), own.targets)
        wanted = parameters_to_vector(torch.autograd.grad(loss, setting.module.parameters()))
        torch.testing.assert_close(found, wanted + 0.2 * setting.start)


@pytest.mark.parametrize("backend", EVERY)
def test_with_one_batch_the_stopping_test_and_the_step_share_one_gradient(backend):
    training = Setting("dense", [7, 9], batch_size=8).training(backend, [0, 1], [5, 5])
    Cohort(training, {}, {}).descend(torch.ones(training.layout.parameters.size), tolerance=0)
    assert (training.work.steps[0], training.work.step_examples[0]) == (5, 35)
    assert training.work.full_examples.tolist() == [0, 45]


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"lr_schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"lr_decay": 0.1, "lr_decay_every": 2}, [1, 1, 0.1, 0.1]),
        ({"warmup_rounds": 3}, [1 / 3, 2 / 3, 1, 1]),
        ({"warmup_rounds": 8, "lr_schedule": "linear"}, [1 / 8, 2 / 8, 3 / 8, 4 / 8]),
        ({"warmup_rounds": 2, "lr_schedule": [2, 3, 0.5]}, [1, 3, 0.5, 0.5]),
    ],
)
def test_rate_schedules(options, rates):
    client = ClientSettings(lr=1, **options)
    assert [client.rate(round, 4) for round in (1, 2, 3, 4)] == pytest.approx(rates, abs=1e-6)
