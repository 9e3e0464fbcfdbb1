"""Windows and Apple's GPU, as far as Linux can stand in for them."""

import os
import signal

import pytest
import torch
from support import assert_agree, assert_identical, blobs, invoke
from torch import nn

import fedsim
from fedsim.core import limits
from fedsim.runtimes.runtime import Runtime

ONLY_ON_POSIX = "sysconf fork preadv pwritev setpgid killpg getuid getgid sched_getaffinity"


@pytest.fixture
def like_windows(monkeypatch):
    for name in ONLY_ON_POSIX.split():
        monkeypatch.delattr(os, name)
    for name in ("SIGKILL", "SIGHUP"):
        monkeypatch.delattr(signal, name)
    monkeypatch.setattr("platform.system", lambda: "Windows")
    limits.memory.cache_clear()


def test_a_run_with_state_on_disk_needs_nothing_that_windows_lacks(like_windows, run):
    keys = {"rounds": 3, "strategy.name": "scaffold"}
    assert_identical(run(keys).folder, run(keys | {"runtime.state_megabytes": 0}).folder)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run", "--set=runtime.kind=processes"], "WSL 2"),
        (["run", "--set=runtime.backend=compiled"], "not made for Windows"),
        (["deploy", "init", "demo", "--server=localhost"], "WSL 2"),
    ],
)
def test_what_cannot_work_on_windows_is_refused(arguments, complaint, like_windows):
    result = invoke(*arguments)
    assert (result.exit_code, complaint in result.stderr) == (2, True)


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="there is an Apple GPU")
def test_a_missing_apple_gpu_is_refused():
    result = invoke("run", "--set=runtime.device=mps")
    assert (result.exit_code, "no Apple GPU" in result.stderr) == (2, True)


@pytest.fixture(scope="module")
def accelerator():
    """PyTorch's lazy tensors are a device of their own, whose tensors do not mix with the CPU's."""
    if torch.backends.mps.is_available():
        return torch.device("mps")
    pytest.importorskip("torch._lazy.ts_backend").init()
    return torch.device("lazy")


@pytest.mark.parametrize(
    "strategy", ["fedavg", "scaffold", "fedadmm-insa", "fedsam", "moon", "fedper"]
)
def test_the_loop_on_an_accelerator_gives_the_cpus_model(strategy, accelerator, run, monkeypatch):
    layers = nn.Linear(5, 4), nn.ReLU(), nn.Dropout(0.2), nn.Linear(4, 3)
    live = {"model": nn.Sequential(*layers), "data": blobs(40)}
    keys = {"rounds": 2, "partition.clients": 2, "strategy.name": strategy, "client.batch_size": 8}
    on_cpu = run(keys | {"runtime.backend": "loop"}, **live)
    monkeypatch.setattr(Runtime, "device_here", lambda _: accelerator)
    assert_agree(run(keys, **live).folder, on_cpu.folder, 1e-4)


def test_an_accelerator_that_trains_wrongly_is_refused(accelerator, run, monkeypatch):
    class Careless(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * (1 + (self.training and inputs.device.type != "cpu"))

    monkeypatch.setattr(Runtime, "device_here", lambda _: accelerator)
    with pytest.raises(fedsim.InputError, match="differs from plain PyTorch in the training step"):
        run({"partition.clients": 2}, model=Careless(5, 3), data=blobs(40))
