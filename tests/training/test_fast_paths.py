import math
import threading

import pytest
import torch
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.scaffold import Scaffold
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_agree, blobs
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.training.backends import base, choice
from fedsim.training.backends.fused import spectral
from fedsim.training.backends.fused.factored import Factored
from fedsim.training.backends.fused.sample_space import SampleSpace


class Tutorial(nn.Module):
    """As PyTorch's tutorials write a network."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 3, 3), nn.Linear(27, 10)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.conv(x)), 2)
        return self.head(x.view(x.size(0), -1))


class Residual(Tutorial):
    def forward(self, x):
        return super().forward(x + x.relu())


SMALL = {"rounds": 2, "data.train_size": 90, "partition.kind": "quantity", "partition.clients": 5}


@pytest.mark.parametrize(("build", "backend"), [(Tutorial, "fused"), (Residual, "vmap")])
def test_a_users_class_is_fused_if_it_is_a_chain(build, backend, run, capsys):
    model = build().double()
    chosen = fedsim.run({}, overrides=SMALL, model=model, out="chosen")
    assert f"training    {backend} on " in capsys.readouterr().err
    assert_agree(chosen.folder, run(SMALL | {"runtime.backend": "loop"}, model=model).folder, 1e-12)


@pytest.mark.parametrize(
    ("build", "channels_last"),
    [
        (Tutorial, False),
        (lambda: nn.Sequential(nn.Conv2d(1, 3, 3), nn.Conv2d(3, 10, 6), nn.Flatten()), True),
    ],
)
def test_channels_last_changes_nothing_and_is_left_out_where_it_fails(
    build, channels_last, run, monkeypatch
):
    calls = counting(monkeypatch, choice.BackendChoice, "build")
    model = build().double()
    plain = run(SMALL | {"runtime.backend": "loop"}, model=model)
    monkeypatch.setattr(choice, "_HEAVY_CONVOLUTIONS", 0)
    assert_agree(run(SMALL, model=model).folder, plain.folder, 1e-12)
    assert calls[-1][0].channels_last == channels_last


USES = {
    "in place": lambda u, z: u.sub_(z),
    "anew": lambda u, z: u - z,
    "twice": lambda u, z: (u - z) - z + z,
    "both": lambda u, z: 0.5 * (u - z) + 0.5 * u - 0.5 * z,
    "another start": lambda u, z: (u - 2 * z) + z,
    "changed first": lambda u, z: u.mul_(2).sub_(z).sub_(z) / 2,
    "through numpy": lambda u, z: torch.as_tensor(u.cpu().numpy()).to(z) - z,
    "as a tensor": lambda u, z: torch.as_tensor(u).clone() - z,
}


@pytest.mark.parametrize("use", USES)
def test_factored_parameters_behave_as_any_tensor(use, run):
    kinds = set()

    class Using(FedAvg):
        def train(self, cohort, z):
            kinds.add(type(u := cohort.descend(z)))
            return fedsim.Update({"delta": USES[use](u, z)})

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).double()
    fast = run(SMALL, model=model, strategy=Using())
    assert kinds == {Factored}
    assert_agree(fast.folder, run(SMALL | {"runtime.backend": "loop"}, model=model).folder, 1e-12)


def test_a_client_that_overflows_is_left_out_of_a_factored_sum(run, monkeypatch):
    calls = counting(monkeypatch, Factored, "weighted_sum")
    inputs, labels = blobs(20, 70)
    inputs[:5] *= 1e30
    data = {"train": (inputs, labels), "client": [0] * 10 + [1] * 10}
    keys = {
        "partition.kind": "column",
        "data.test_fraction": 0,
        "rounds": 1,
        "client.batch_size": 5,
    }
    data["test"] = inputs[10:], labels[10:]
    both, alone = run(keys, data=data), run(keys | {"server.cohorts": [[1]]}, data=data)
    assert calls
    assert both.metrics[0]["rejected"] == [0]
    assert_agree(both.folder, alone.folder, 1e-6)


@pytest.mark.parametrize("backend", ["fused", "vmap", "loop"])
def test_chunks_on_several_threads_give_the_bits_of_one(backend, run, monkeypatch):
    monkeypatch.setitem(base.CHUNK_BYTES, "cpu", 80_000)
    monkeypatch.setattr("fedsim.training.process.allocated_cpus", lambda: 2)
    threads = set()

    class Watched(Scaffold):
        def train(self, cohort, z):
            threads.add(threading.current_thread().name)
            return super().train(cohort, z)

    keys = SMALL | {"partition.clients": 9, "runtime.backend": backend, "runtime.device": "cpu"}
    one = run(keys, strategy=Watched())
    torch.set_num_threads(2)
    try:
        two = run(keys, strategy=Watched())
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert len(threads) > 1
    assert_agree(one.folder, two.folder, 0)


@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(4, 9), st.integers(4, 9)),
    kernel=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
)
def test_a_spectral_convolution_is_pytorchs(size, kernel, padding):
    torch.manual_seed(0)
    images = torch.randn(2, 5, 3, *size, dtype=torch.float64, requires_grad=True)
    filters = torch.randn(2, 4, 3, *kernel, dtype=torch.float64, requires_grad=True)
    outputs = torch.stack(
        [functional.conv2d(x, w, padding=padding) for x, w in zip(images, filters, strict=True)]
    )
    outputs.backward(error := torch.randn_like(outputs))
    layer, batch_last = spectral.SpectralConvolution(padding), (0, 2, 3, 4, 1)
    with torch.no_grad():
        found, kept = layer.forward(images.permute(batch_last), filters)
        gradient = layer.gradient(error.permute(batch_last), kept)
        passed_on = layer.backward(error.permute(batch_last), kept, filters)
    wanted = [outputs.permute(batch_last), filters.grad, images.grad.permute(batch_last)]
    torch.testing.assert_close([found, gradient, passed_on], wanted, rtol=0, atol=1e-12)


def counting(monkeypatch, owner, method):
    calls, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *a: calls.append(a) or original(*a))
    return calls


def test_convolutions_with_many_channels_train_spectrally_as_in_the_loop(run, monkeypatch):
    calls = counting(monkeypatch, spectral.SpectralConvolution, "forward")
    layers = nn.Conv2d(1, 32, 1), nn.Tanh(), nn.Conv2d(32, 64, 5, padding=2), nn.ReLU()
    model = nn.Sequential(*layers, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(256, 10)).double()
    keys = SMALL | {"rounds": 1, "data.test_fraction": 0.01}
    fast = run(keys | {"runtime.backend": "fused"}, model=model)
    assert calls
    assert_agree(fast.folder, run(keys | {"runtime.backend": "loop"}, model=model).folder, 1e-12)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"client.weight_decay": 0.1, "client.epochs": 2.5},
        {"strategy.name": "scaffold"},
        {"strategy.name": "isgd", "strategy.spread": 0.1},
        {"strategy.name": "fedadmm-insa", "strategy.convexity": 0.1, "client.epochs": 12},
        {"strategy.name": "fedadmm-in", "strategy.convexity": 1, "client.batch_size": "full"},
    ],
)
def test_training_in_the_span_of_the_samples_is_the_loop(keys, run, monkeypatch):
    calls = counting(monkeypatch, SampleSpace, "write")
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).double()
    keys = SMALL | {"client.epochs": 6, "client.batch_size": 7} | keys
    fast, loop = (run(keys | {"runtime.backend": b}, model=model) for b in ("fused", "loop"))
    assert calls
    assert_agree(fast.folder, loop.folder, 1e-12)
    for work in ("local_steps", "criterion_evaluations"):
        assert fast.summary[work] == loop.summary[work]


def test_a_stopping_test_keeps_its_digits_near_a_solution(run, monkeypatch):
    calls = counting(monkeypatch, SampleSpace, "norms")

    class Exact(FedAvg):
        def train(self, cohort, z):
            u = cohort.descend(z, linear=torch.full_like(z, 0.01), tolerance=1e-11)
            return fedsim.Update({"delta": u - z})

    # Inputs of norm 1 along the linear term: the two gradients cancel, by half in each step.
    data = torch.full((8, 4096), 1 / 64), torch.arange(8.0)
    keys = {"rounds": 1, "partition.clients": 2, "client.epochs": 200, "client.batch_size": "full"}
    keys |= {"client.lr": 0.25, "runtime.backend": "fused"}
    fast = run(keys, model=nn.Linear(4096, 1, bias=False).double(), data=data, strategy=Exact())
    assert calls
    assert fast.summary["local_steps"] == 2 * math.ceil(math.log2(1e11))
