"""On a GPU, the same runs as on the CPU. Skipped without one."""

import warnings

import pytest
import torch
from fedsim.attacks import attack, infer_membership
from support import assert_agree, assert_identical, blobs, untimed_metrics, write_mnist
from torch import nn

import fedsim
from fedsim.experiments.scenario.sections import STRATEGY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SMALL = {"rounds": 3, "partition.kind": "dirichlet", "partition.clients": 6, "client.epochs": 2}
CUDA, CPU = {"runtime.device": "cuda"}, {"runtime.device": "cpu"}


def wide(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(80, 64), *middle, nn.ReLU(), nn.Linear(64, 3)).double()


def assert_as_on_the_cpu(run, keys, **live):
    on_gpu, on_cpu = (run(SMALL | keys | device, **live) for device in (CUDA, CPU))
    assert_agree(on_gpu.folder, on_cpu.folder, 1e-9)
    for loss in on_cpu.summary.keys() & {"test_loss", "personal_loss"}:
        assert on_gpu.summary[loss] == pytest.approx(on_cpu.summary[loss], abs=1e-9)


@pytest.mark.parametrize("name", [n for n in STRATEGY.names() if not n.startswith("langevin")])
def test_strategies_agree_with_the_cpu(run, name):
    keys = {"strategy.name": name, "partition.test_fraction": 0.2}
    keys |= {"model.lora": {"rank": 2}} if name == "ffa-lora" else {}
    assert_as_on_the_cpu(run, keys, model=wide(), data=blobs(200, 80))


@pytest.mark.parametrize(
    "keys",
    [
        {"runtime.backend": "loop"},
        {"runtime.backend": "vmap"},
        {"strategy.name": "fedadmm-insa", "strategy.convexity": 0.1, "client.epochs": 12},
        {"client.optimizer": "adam", "client.clip_norm": 1.0},
        {"client.momentum": 0.9, "client.weight_decay": 0.01},
        {"adversary.kind": "noise", "adversary.scale": 0.01},
        {"privacy.noise_multiplier": 0.1, "server.sampling": "poisson", "privacy.noise_seed": 0},
        {"record.rounds": [2], "record.truth": True},
        {"strategy.name": "scaffold", "runtime.state_megabytes": 0},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_settings_agree_with_the_cpu(run, keys):
    assert_as_on_the_cpu(run, keys, model=wide(), data=blobs(200, 80))


def test_batch_norm_agrees_with_the_cpu(run):
    assert_as_on_the_cpu(run, {}, model=wide(nn.BatchNorm1d(64)), data=blobs(200, 80))


@pytest.mark.parametrize("backend", ["fused", "vmap", "loop"])
def test_convolutions_agree_with_the_cpu(run, tmp_path, backend):
    write_mnist(tmp_path / "mnist")
    keys = {"data.name": "mnist", "data.path": "mnist", "runtime.backend": backend}
    model = nn.Sequential(
        nn.Conv2d(1, 4, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 2, 5, stride=2), nn.Flatten()
    )
    assert_as_on_the_cpu(run, keys, model=model.append(nn.Linear(32, 10)).double())


@pytest.mark.parametrize("middle", [[], [nn.Dropout()]], ids=["fused", "dropout"])
def test_a_resumed_run_is_the_unbroken_one(run, middle):
    live = {"model": wide(*middle).float(), "data": blobs(200, 80)}
    keys = SMALL | CUDA | {"strategy.name": "fedadmm-insa"}
    whole, part = run(keys, **live), run(keys, stop_after=1, **live)
    fedsim.resume(part.folder, quiet=True, **live)
    assert_identical(whole.folder, part.folder)


@pytest.mark.parametrize("backend", ["fused", "vmap", "loop"])
def test_no_step_waits_for_the_gpu(run, backend):
    def waits_and_steps(batch_size):
        keys = SMALL | CUDA | {"runtime.backend": backend, "client.batch_size": batch_size}
        keys |= {"partition.kind": "iid", "strategy.name": "fedprox"}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = run(keys, model=wide(), data=blobs(900, 80))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = sum("called a synchronizing" in str(warning.message) for warning in caught)
        return waits, untimed_metrics(result.folder)[0]["local_steps"]

    waits_and_steps(40)  # the libraries' own first calls
    (few_waits, few), (many_waits, many) = waits_and_steps(40), waits_and_steps(4)
    assert many == 10 * few
    assert 0 < many_waits == few_waits


def test_a_model_that_works_only_on_the_cpu_is_refused_before_the_run(run, tmp_path):
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.arange(5))

    with pytest.raises(fedsim.InputError, match=r'fails on the GPU.*runtime.device = "cpu"'):
        run(SMALL, model=Shifted(5, 3), data=blobs(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_dp_sgd_agrees_with_the_cpu(run):
    keys = {"privacy.unit": "sample", "privacy.noise_multiplier": 1, "privacy.noise_seed": 0}
    assert_as_on_the_cpu(run, keys, model=wide(), data=blobs(200, 80))


@pytest.mark.parametrize(
    ("model", "method"), [("mlp", "auto"), ("mlp", "awa"), ("mlp", "sme"), ("cnn", "auto")]
)
def test_attacks_run_on_the_gpu(model, method, run):
    keys = {"rounds": 1, "data.train_size": 8, "partition.clients": 2, "model.name": model}
    folder = run(keys | {"client.lr": 0.01, "record": {"clients": [0], "truth": True}}).folder
    result = attack(folder, method=method, options={"iterations": 150}, quiet=True)
    assert result["device"] == "cuda"
    assert result["psnr"] > result["blind_guess"]["psnr"]
    assert infer_membership(folder, quiet=True)["auc"] > 0.9
