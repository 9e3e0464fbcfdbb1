"""The kernels: their arithmetic, threads and cache, and what keeps a model from them."""

import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from captured import ACTIVATIONS, CPU, HOST, OPTIMISERS, TARGETS, compiled, model_of, results
from support import assert_agree, assert_identical, blobs
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.data.samples import Samples
from fedsim.runtimes.local import LocalRuntime
from fedsim.training import batches
from fedsim.training.backends.compiled import machine, tiles
from fedsim.training.backends.compiled.kernels.product import Tile, product
from fedsim.training.backends.compiled.llvm.library import Kernel, Library, optimised
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.compiled.workspace import Workspace
from fedsim.training.backends.loop.backend import LoopBackend
from fedsim.training.settings import ClientSettings
from fedsim.training.tasks import Classification, Regression


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("optimiser", OPTIMISERS[::2])
def test_blocks_slices_and_float32_change_only_the_rounding(target, optimiser, monkeypatch):
    monkeypatch.setattr(tiles, "_LONGEST_RUN", 32)
    monkeypatch.setattr(tiles, "_BLOCK_BYTES", 2048)
    monkeypatch.setattr(machine, "_MOST_ACTIVATION_BYTES", 40_000)
    torch.manual_seed(0)
    first = nn.Conv2d(3, 40, 3), nn.Tanh(), nn.Conv2d(40, 9, 2), nn.Dropout(0.2), nn.AvgPool2d(2)
    module = nn.Sequential(*first, nn.Flatten(), nn.Linear(36, 256), nn.GELU(), nn.Linear(256, 70))
    samples = Samples(torch.randn(60, 3, 7, 7), torch.arange(60))
    model = model_of(module, Classification(), samples)
    options, (start, _) = ClientSettings(batch_size=17, **optimiser), model.read()
    backend = compiled(model, samples, options, TARGETS[target])
    assert backend._machine.capacity < 17
    found = results(backend, samples, [41, 19], start)
    wanted = results(LoopBackend(model.copy_to(CPU), options), samples, [41, 19], start)
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_are_pytorchs_over_the_whole_range(activation, dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 600), torch.linspace(0, 9, 400)])
    inputs = torch.cat([sizes, -sizes, torch.tensor([math.nan])]).to(dtype)[:, None]
    module = nn.Sequential(nn.Linear(1, 1, bias=False), activation).to(dtype)
    samples = Samples(inputs, torch.zeros_like(inputs))
    backend = compiled(model_of(module, Regression(), samples), samples, ClientSettings())
    ((found, _),) = backend.predictions(torch.ones(1), backend.model.read()[1], samples)
    wanted, rounding = activation(inputs.double()), 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(found.double(), wanted, rtol=rounding, atol=rounding, equal_nan=True)


@pytest.mark.parametrize("channels", [1, 16])
def test_a_long_sum_in_float32_keeps_its_digits(channels):
    class Mean(nn.Linear):
        def forward(self, x):
            return (x * self.weight).mean(dim=1)

    inputs = torch.full((4, 2**17, channels), 0.1)
    samples = Samples(inputs, inputs[:, 0])
    module = Mean(1, 1, bias=False)
    backend = compiled(model_of(module, Regression(), samples), samples, ClientSettings())
    found = next(backend.predictions(torch.ones(1), backend.model.read()[1], samples))[0]
    torch.testing.assert_close(found, inputs[:, 0], rtol=2e-5, atol=0)


def test_a_back_end_that_is_sent_elsewhere_builds_its_programs_anew():
    module, samples = nn.Sequential(nn.Linear(5, 3), nn.Tanh()), Samples(*blobs(20))
    model = model_of(module, Classification(), samples)
    sent = pickle.loads(pickle.dumps(compiled(model, samples, ClientSettings())))
    ((found, _),) = sent.predictions(*model.read(), samples)
    torch.testing.assert_close(found, module(samples.inputs))


class Example(nn.Module):
    """As PyTorch's example for MNIST is written."""

    def __init__(self):
        super().__init__()
        self.head, self.conv, self.drop = nn.Linear(27, 10), nn.Conv2d(1, 3, 3), nn.Dropout2d(0.25)

    def forward(self, x):
        x = self.drop(functional.max_pool2d(functional.leaky_relu(self.conv(x), 0.1), 2))
        x = functional.dropout(torch.flatten(x, 1), 0.5, self.training)
        return functional.log_softmax(self.head(x), dim=1)


class SteeperInTraining(Example):
    def forward(self, x):
        x = functional.leaky_relu(self.conv(x), 0.5 if self.training else 0.1)
        return self.head(functional.max_pool2d(x, 2).flatten(1))


class ClampingTensors(Example):
    """Too far out for the trial's samples to show it."""

    def forward(self, x):
        return super().forward(functional.hardtanh(x, -50, 50) if torch.is_tensor(x) else x)


class ClampingWhenCalled(Example):
    def __call__(self, x):
        return super().__call__(functional.hardtanh(x, -50, 50))


class ClampingWithoutGradients(Example):
    def forward(self, x):
        return super().forward(x if torch.is_grad_enabled() else functional.hardtanh(x, -50, 50))


SMALL = {"rounds": 2, "data.train_size": 90, "partition.kind": "quantity", "partition.clients": 5}


@pytest.mark.parametrize(
    "build",
    [Example, SteeperInTraining, ClampingTensors, ClampingWhenCalled, ClampingWithoutGradients],
)
@pytest.mark.cpu
def test_each_mode_of_a_users_class_is_compiled_as_it_runs(build, run, capsys):
    model = build().double()
    chosen = fedsim.run({}, overrides=SMALL, model=model, out="chosen")
    assert "training    compiled on " in capsys.readouterr().err
    loop = run(SMALL | {"runtime.backend": "loop"}, model=model)
    assert_agree(chosen.folder, loop.folder, 1e-12)
    for name in ("test_loss", "test_accuracy", "local_loss"):
        assert chosen.metrics[-1][name] == pytest.approx(loop.metrics[-1][name], abs=1e-12)


class Digits(torch.utils.data.Dataset):
    inputs, labels = blobs(150, 64)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index].view(1, 8, 8), self.labels[index]


@pytest.mark.parametrize("window", [1, 2**20])
@pytest.mark.parametrize("keys", [{"data.augment": ["crop", "flip"]}, {"data.in_memory": False}])
def test_samples_that_come_window_by_window_train_as_in_the_loop(keys, window, run, monkeypatch):
    monkeypatch.setattr(batches, "_WINDOW_BYTES", window)
    keys = SMALL | keys | {"client.epochs": 2.5, "client.momentum": 0.5, "client.batch_size": 7}
    keys |= {"strategy.name": "fedadmm-insa", "strategy.convexity": 0.1}
    live = {"model": Example().double(), "data": Digits()}
    fast, loop = (run(keys | {"runtime.backend": b}, **live) for b in ("compiled", "loop"))
    assert_agree(fast.folder, loop.folder, 1e-12)
    for work in ("local_steps", "criterion_evaluations"):
        assert fast.summary[work] == loop.summary[work]


def test_a_label_that_goes_wrong_during_the_run_stops_it(run):
    data = Digits()

    def spoil(_):
        data.labels = data.labels + 10

    keys = {"rounds": 2, "data.in_memory": False, "runtime.backend": "compiled"}
    with pytest.raises(fedsim.RunError, match="label is not among"):
        run(keys, model=Example(), data=data, callback=spoil)


@pytest.mark.parametrize("keys", [{}, {"client.momentum": 0.5}])
def test_a_client_that_overflows_leaves_nothing_behind_for_the_next(keys, run):
    torch.manual_seed(0)
    inputs, labels = blobs(20, 27)
    inputs[:5] *= 1e30
    inputs = inputs.view(20, 3, 3, 3)
    data = {"train": (inputs, labels), "client": [0] * 11 + [1] * 9}
    data["test"] = inputs[11:], labels[11:]
    layers = (
        nn.Conv2d(3, 3, 2),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(12, 5),
        nn.ELU(),
        nn.Linear(5, 3),
    )
    keys = keys | {"partition.kind": "column", "rounds": 1, "client.batch_size": 5}
    keys |= {"runtime.backend": "compiled", "data.standardize": False}
    live = {"model": nn.Sequential(*layers), "data": data}
    both, alone = run(keys, **live), run(keys | {"server.cohorts": [[1]]}, **live)
    assert both.metrics[0]["rejected"] == [0]
    assert_agree(both.folder, alone.folder, 0)


@pytest.mark.cpu
def test_threads_that_share_a_chunk_give_the_bits_of_one(run, monkeypatch):
    monkeypatch.setattr(machine, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr("fedsim.training.process.allocated_cpus", lambda: 3)
    spaces, original = [], Workspace.allocated
    monkeypatch.setattr(Workspace, "allocated", lambda own: spaces.append(1) or original(own))
    keys, model = {"rounds": 3, "partition.kind": "quantity"}, Example()
    one, alone = run(keys, model=model), len(spaces)
    torch.set_num_threads(3)
    try:
        three = run(keys, model=model)
    finally:
        torch.set_num_threads(1)
    assert len(spaces) > 2 * alone
    assert_agree(one.folder, three.folder, 0)


@pytest.mark.cpu
def test_few_samples_give_every_thread_predictions_to_make(monkeypatch):
    module = nn.Linear(4, 3)
    samples = Samples(torch.randn(700, 4), torch.arange(700) % 3)
    model = model_of(module, Classification(), samples)
    backend = compiled(model, samples, ClientSettings())
    weights = model.layout.read(model.with_loss)
    counts, original = [], machine.Machine.run
    monkeypatch.setattr(machine.Machine, "run", lambda *a: counts.append(len(a[2])) or original(*a))
    alone = backend.score(*weights, samples)
    torch.set_num_threads(5)
    try:
        assert backend.score(*weights, samples) == alone
    finally:
        torch.set_num_threads(1)
    assert counts[0] < 5 <= counts[1]


@pytest.mark.slow
def test_runs_that_race_for_an_empty_cache_give_the_bits_of_a_warm_one(run, tmp_path, monkeypatch):
    warm = run({"rounds": 2}, "demo")
    monkeypatch.setenv("FEDSIM_CACHE", str(tmp_path / "empty"))
    command = [sys.executable, "-m", "fedsim", "run", "demo", "--set=rounds=2", "--out"]
    racing = [subprocess.Popen([*command, name], stderr=subprocess.DEVNULL) for name in "ab"]
    assert [process.wait(300) for process in racing] == [0, 0]
    for name in "ab":
        assert_identical(name, warm.folder)


def test_a_cache_is_used_mended_if_damaged_and_done_without_if_it_cannot_be_written(monkeypatch):
    emitted = []
    kernel = Kernel(lambda k: emitted.append(k))
    monkeypatch.setenv("FEDSIM_CACHE", "own")

    def compilations():
        assert Library(HOST, 32).address(kernel)
        return len(emitted)

    Library(HOST, 32)
    others = set(Path("own/kernels").iterdir())
    assert [compilations(), compilations()] == [1, 1]
    (path,) = set(Path("own/kernels").iterdir()) - others
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    assert [compilations(), compilations(), path.read_bytes()] == [2, 2, whole]
    monkeypatch.setenv("FEDSIM_CACHE", str(path))
    assert [compilations(), compilations()] == [3, 4]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("x86_64-linux-gnu", "skylake-avx512", "", 512, 32), r"vfmadd231ps\s.*%zmm"),
        (Target("aarch64-linux-gnu", "neoverse-n1", "", 128, 32), r"fmla\s+v\d+\.4s"),
    ],
    ids=["AVX-512", "NEON"],
)
def test_the_product_compiles_to_other_processors_own_vectors(target, instruction):
    kernel = product(form=Tile(6, 4, is_transposed=False, is_ragged=False)).kernel
    module = optimised(kernel.emit("product", target, 32), target.machine())
    assert len(re.findall(instruction, target.machine().emit_assembly(module))) >= 6 * 4


def test_asking_for_the_kernels_keeps_a_run_off_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert LocalRuntime().device_here().type == "cuda"
    assert LocalRuntime(backend="compiled").device_here() == CPU


@pytest.mark.cpu
def test_the_environment_can_narrow_the_vectors(monkeypatch):
    monkeypatch.setenv("FEDSIM_VECTOR_BITS", "256")
    assert Target.of_host().vector_bits <= 256
    assert "+avx512f" not in Target.of_host().features
    monkeypatch.setenv("FEDSIM_VECTOR_BITS", "128")
    assert Target.of_host().vector_bits == 128
    monkeypatch.setenv("FEDSIM_VECTOR_BITS", "avx2")
    with pytest.raises(fedsim.InputError, match="128, 256 or 512"):
        fedsim.run({}, out="refused")
