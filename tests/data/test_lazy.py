"""Data that stays in its `Dataset` or its files until a batch needs it."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from support import COMMAND, assert_agree, assert_identical, blobs, sets, wait_for_rounds
from torch import nn
from torch.utils.data import Dataset

import fedsim
from fedsim.data.lazy import survey

INPUTS, LABELS = blobs(40)
KEYS = {"rounds": 2, "partition.clients": 3, "client.batch_size": 4, "client.epochs": 2}


class Plain(Dataset):
    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return INPUTS[index], LABELS[index]


class Jittered(Plain):
    def __getitem__(self, index):
        noise = torch.rand(()) + np.random.rand() + random.random()
        return INPUTS[index] + noise, LABELS[index]


@pytest.fixture
def in_other_processes(monkeypatch):
    return lambda: monkeypatch.setattr(survey, "_LOADED_ELSEWHERE_FROM_BYTES", 0)


@pytest.mark.parametrize("backend", ["compiled", "fused", "vmap", "loop"])
def test_samples_on_demand_give_the_bits_of_those_in_memory(backend, run, in_other_processes):
    keys = KEYS | {
        "runtime.backend": backend,
        "partition.kind": "dirichlet",
        "data.standardize": True,
    }
    keys |= {"adversary.kind": "label-flip"}
    in_other_processes()
    lazy, kept = (run(keys | {"data.in_memory": way}, data=Plain()) for way in (False, True))
    assert_identical(lazy.folder, kept.folder)


def test_a_random_dataset_is_asked_again_in_each_epoch(run):
    seen = []

    class Watching(nn.Linear):
        def forward(self, inputs):
            seen.append(inputs[:, 0].tolist())
            return super().forward(inputs)

    keys = KEYS | {"partition.clients": 1, "client.batch_size": "full", "runtime.backend": "loop"}
    run(keys, data=(Jittered(), Plain()), model=Watching(5, 3))
    noises = [torch.tensor(batch) - INPUTS[:, 0] for batch in seen if len(batch) == 40]
    drawn = torch.cat([noise for noise in noises if noise.any()])
    assert len(drawn.unique()) == 2 * 2 * 40
    assert 0 < drawn.min() < 0.6 and 2.4 < drawn.max() < 3  # noqa: PT018


def test_its_draws_depend_on_nothing_but_the_seed(run, in_other_processes):
    live = {"data": (Jittered(), Jittered()), "model": nn.Linear(5, 3).double()}
    keys = KEYS | {"strategy.name": "fedadmm-insa"}
    first = run(keys, **live)
    assert_agree(first.folder, run(keys | {"runtime.backend": "loop"}, **live).folder, 1e-12)
    in_other_processes()
    stopped = run(keys, stop_after=1, **live)
    assert_identical(fedsim.resume(stopped.folder, quiet=True, **live).folder, first.folder)


def test_a_generator_that_cannot_be_seeded_gets_a_notice(run, caplog):
    class Own(Plain):
        generator = np.random.default_rng()

        def __getitem__(self, index):
            return INPUTS[index] + self.generator.random(), LABELS[index]

    run(KEYS, data=Own())
    assert "cannot be repeated" in caplog.text
    assert "held out from a Dataset with random transforms" in caplog.text


def test_a_file_that_the_dataset_keeps_open_is_read_rightly(run, in_other_processes):
    padded = np.zeros((40, 1500), np.float32)
    padded[:, -5:] = INPUTS
    padded.tofile("rows.bin")

    with Path("rows.bin").open("rb") as file:

        class Seeking(Plain):
            def __getitem__(self, index):
                file.seek(6000 * index)
                return np.frombuffer(file.read(6000), np.float32)[-5:], LABELS[index]

        in_other_processes()
        keys = KEYS | {"rounds": 12, "client.batch_size": 1, "client.epochs": 1}
        lazy = run(keys | {"data.in_memory": False}, data=Seeking())
    assert_identical(lazy.folder, run(keys, data=Plain()).folder)


def test_loading_runs_ahead_of_training(run, in_other_processes):
    class Logging(Plain):
        def __getitem__(self, index):
            with Path("loads").open("a") as log:
                log.write(f"{os.getpid()}\n")
            return super().__getitem__(index)

    def loaded_elsewhere():
        return sum(int(pid) != os.getpid() for pid in Path("loads").read_text().split())

    class Waiting(nn.Linear):
        def forward(self, inputs):
            deadline = time.monotonic() + 60
            while (
                len(inputs) == 10 and loaded_elsewhere() < 20
            ):  # a second batch, in the first step
                assert time.monotonic() < deadline
            return super().forward(inputs)

    in_other_processes()
    keys = {"rounds": 1, "partition.clients": 1, "data.in_memory": False, "runtime.backend": "loop"}
    run(keys, data=(Logging(), Plain()), model=Waiting(5, 3))
    assert loaded_elsewhere() >= 40


def test_a_changed_sample_is_noticed_at_a_resume(run):
    class Changed(Plain):
        def __getitem__(self, index):
            return INPUTS[index] + (index == 23), LABELS[index]

    stopped = run(KEYS | {"data.in_memory": False}, data=Plain(), stop_after=1)
    with pytest.raises(fedsim.InputError, match="not what the run"):
        fedsim.resume(stopped.folder, data=Changed())


@pytest.fixture
def images():
    pixels = np.random.default_rng(0).integers(0, 256, (24, 9, 9, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Path(f"images/{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{number % 3}/{number}.png")
    return KEYS | {"data.name": "folder", "data.path": "images"}


def test_a_folder_too_large_for_memory_trains_as_a_small_one(images, run, monkeypatch, capsys):
    small = run(images)
    monkeypatch.setattr(survey, "MOST_VALUES_IN_MEMORY", 100)
    large = fedsim.run({}, overrides=images)
    assert "loaded batch by batch" in capsys.readouterr().err
    assert_identical(large.folder, small.folder)


def test_a_truncated_image_is_named_before_training(images, run):
    damaged = Path("images/2/23.png")
    damaged.write_bytes(damaged.read_bytes()[:120])
    with pytest.raises(fedsim.InputError, match=r"23\.png cannot be read"):
        run(images | {"data.in_memory": False})


LARGE = """
import numpy as np, torch

class Noise(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        return np.full((3, 128, 128), index % 2 + index / 1e6, np.float32), index % 2

def data(size):
    return Noise(size), Noise(50)

def model():
    return torch.nn.Sequential(torch.nn.AvgPool2d(64), torch.nn.Flatten(), torch.nn.Linear(12, 2))
"""


def start_large(size, **keys):
    Path("large.py").write_text(LARGE)
    keys |= {"data.name": "large.py:data", "data.size": size, "model.name": "large.py:model"}
    return psutil.Popen([*COMMAND, "run", "--out=out", *sets(keys)], stderr=subprocess.DEVNULL)


@pytest.mark.slow
def test_the_loaders_end_with_a_killed_run():
    process = start_large(100, rounds=10**6, **{"data.in_memory": False})
    wait_for_rounds(process, "out", 1)
    loaders = process.children()
    process.kill()
    process.wait()
    assert loaders
    deadline = time.monotonic() + 60
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in loaders):
        assert time.monotonic() < deadline


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figures of memory")
@pytest.mark.parametrize("runtime", ["local", "ray", "processes"])
def test_twenty_gigabytes_train_in_under_two(runtime):
    keys = {"rounds": 1, "runtime.kind": runtime, "runtime.workers": 1, "client.batch_size": 32}
    process, peak = start_large(102_000, **keys), 0
    while process.poll() is None:
        for member in (process, *process.children(recursive=True)):
            try:
                peak = max(peak, member.memory_info().rss)
            except psutil.NoSuchProcess:
                continue
        time.sleep(0.2)
    assert process.returncode == 0
    assert '"test_accuracy": 1.0' in Path("out/summary.json").read_text()
    assert peak < 2e9
