from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from plain_loops import TWINS, assert_same_weights, descended, twice
from support import assert_agree, assert_identical, blobs
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedsim
from fedsim.data.augmentation import Augmentation
from fedsim.data.samples import Collated
from fedsim.data.spec import DataSpec, Scaling

SCALING = Scaling(divisor=255, mean=(0.5, 0.25), std=(0.25, 0.5))
SPEC = DataSpec(kind="image", input_shape=(2, 5, 6), classes=("a", "b"), input_scaling=SCALING)
IMAGE = torch.arange(1.0, 61).view(1, 2, 5, 6)
FUNCTIONS = """
import torch

def halve(inputs):
    return inputs.mul_(0.5)

def jitter(inputs):
    return inputs + torch.randn_like(inputs) + len(inputs) / 100

def shrink(inputs):
    return inputs[..., 1:]
"""


def outcomes(given, count=2000):
    """The distinct results of augmenting one image many times, and each one's share."""
    images = IMAGE.repeat(count, 1, 1, 1)
    augmentation = Augmentation.of(given, SPEC, Collated(images[:2], torch.zeros(2)))
    found, counts = augmentation.of_batch(images, np.uint64(1)).unique(dim=0, return_counts=True)
    return found, counts / count


def test_a_crop_is_any_window_of_the_image_on_black():
    black = torch.tensor([-2.0, -0.5]).view(1, 2, 1, 1)
    padded = functional.pad(IMAGE - black, [2] * 4) + black
    windows = [padded[0, :, t : t + 5, s : s + 6] for t, s in product(range(5), repeat=2)]
    found, shares = outcomes([{"name": "crop", "padding": 2}])
    assert torch.equal(found, torch.stack(windows).unique(dim=0))
    assert shares.tolist() == pytest.approx([1 / 25] * 25, abs=0.015)


def test_flips_are_independent_and_even():
    found, shares = outcomes(["flip", "vertical-flip"])
    wanted = torch.cat([IMAGE.flip(axes) for axes in ([], [2], [3], [2, 3])])
    assert torch.equal(found, wanted.unique(dim=0))
    assert shares.tolist() == pytest.approx([0.25] * 4, abs=0.03)


def test_cutout_blanks_a_square_around_any_pixel():
    wanted = IMAGE.repeat(30, 1, 1, 1)
    for image, (row, column) in zip(wanted, product(range(5), range(6)), strict=True):
        image[:, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = 0
    assert torch.equal(outcomes([{"name": "cutout", "size": 3}])[0], wanted.unique(dim=0))


@pytest.mark.parametrize("backend", ["compiled", "fused", "vmap", "loop"])
def test_a_function_changes_training_and_not_evaluation(backend, run):
    Path("own.py").write_text(FUNCTIONS)
    (inputs, labels), model = blobs(12), nn.Linear(5, 3).double()
    keys = TWINS | {"data.augment": "own.py:halve", "runtime.backend": backend}
    result = run(keys, model=model, data=twice(TensorDataset(inputs := inputs.double(), labels)))
    wanted = descended(model, lambda m: functional.cross_entropy(m(inputs / 2), labels))
    assert_same_weights(result.model, wanted)
    loss = functional.cross_entropy(wanted(inputs), labels).item()
    assert result.summary["test_loss"] == pytest.approx(loss)


@pytest.mark.slow
@pytest.mark.parametrize("augment", [["crop", "flip", "cutout"], "own.py:jitter"])
@pytest.mark.parametrize(
    "more",
    [
        {"client.epochs": 6, "client.batch_size": 7},
        {"strategy.name": "fedadmm-insa", "client.epochs": 3, "client.batch_size": 20},
    ],
)
def test_every_back_end_and_a_resumed_run_meet_the_same_batches(augment, more, run):
    Path("own.py").write_text(FUNCTIONS)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)).double()
    plain = {
        "rounds": 2,
        "data.train_size": 90,
        "partition.kind": "quantity",
        "partition.clients": 5,
    }
    keys = plain | more | {"data.augment": augment}
    loop = run(keys | {"runtime.backend": "loop"}, model=model)
    for backend in ("vmap", "fused", "auto"):
        fast = run(keys | {"runtime.backend": backend}, model=model)
        assert_agree(loop.folder, fast.folder, 1e-12)
    stopped = run(keys, model=model, stop_after=1)
    assert_identical(fedsim.resume(stopped.folder, model=model, quiet=True).folder, fast.folder)
    assert loop.summary["test_loss"] != run(plain | more, model=model).summary["test_loss"]


@pytest.mark.parametrize(
    ("augment", "data", "message"),
    [
        (["corp"], None, "Did you mean 'crop'"),
        ([{"name": "crop", "pad": 2}], None, "takes a whole padding"),
        (["flip", "own.py:halve"], None, "stands alone"),
        ("own.py:shrink", None, r"into .*8, 7"),
        (["flip"], blobs(), "take images"),
        (["flip"], (torch.rand(20, 8, 8, 3), torch.arange(20) % 2), "take images"),
        (["flip"], (torch.rand(20, 1, 2, 2), torch.ones(20, 2, 2).long()), "leave their targets"),
    ],
)
def test_a_mistake_is_named(augment, data, message, run):
    Path("own.py").write_text(FUNCTIONS)
    model = nn.Conv2d(1, 2, 1) if data and data[1].dim() > 1 else None
    with pytest.raises(fedsim.InputError, match=f"data.augment: .*{message}"):
        run({"data.augment": augment}, data=data, model=model)
