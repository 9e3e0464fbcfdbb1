"""A server that lies, and the device's check against it."""

from pathlib import Path

import pytest
import torch
from fedsim.attacks import plant
from fedsim.attacks.cases import RecordedRun
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from support import invoke
from torch import nn

from fedsim import InputError
from fedsim.data.samples import Samples
from fedsim.training.planted_weights import sign_of_planting

KEYS = {"rounds": 1, "data.train_size": 60, "partition.clients": 4, "client.batch_size": 5}
KEYS |= {"record": {"clients": [0], "truth": True}}
ADAM = {"client.optimizer": "adam", "client.lr": 0.001, "client.epochs": 2}


@pytest.mark.parametrize("keys", [{}, ADAM])
def test_images_are_read_from_the_secure_sums(keys, run):
    result = plant(
        run(KEYS | keys | {"data.train_size": 200}).folder, rounds=10, out="out", quiet=True
    )
    assert result["samples"] == 200
    assert result["recovered"] >= 12 > 2 >= result["blind_scores"]["recovered"]
    assert result["recovered_by_round"] == sorted(result["recovered_by_round"])
    assert result["refused_by_devices"] == 1
    claims = load_file("out/reconstruction.safetensors")["inputs"].flatten(1)
    distances = torch.cdist(claims, torch.tensor(load_digits().data / 16).float(), p=torch.inf)
    assert (distances.amin(dim=1) < 0.5 / 16).sum() >= 12


def test_the_picture_shows_no_claim_twice(run, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "fedsim.attacks.planting.outcome.draw_reconstruction", lambda found, *_: drawn.append(found)
    )
    result = plant(run(KEYS).folder, rounds=3, quiet=True)
    assert 0 < result["recovered"] <= len(drawn[0]) <= result["claims"] < result["samples"]


def test_noise_on_the_client_hides_them(run):
    noise = {"privacy": {"noise_at": "client", "noise_multiplier": 0.1, "noise_seed": 0}}
    result = invoke("plant", run(KEYS | noise).folder, "--rounds=2", "--out=out")
    assert "read 0 of 60 images" in " ".join(result.stdout.split())
    assert Path("out/result.json").exists()


def test_a_model_that_cannot_hold_traps_is_named(run):
    with pytest.raises(InputError, match="two or more dense layers"):
        plant(run(KEYS | {"model.name": "linear"}).folder, quiet=True)


def sign_in(run, model, keys=None):
    folder = run(KEYS | (keys or {"client.lr": 1e-9}), model=model).folder
    recorded = RecordedRun(folder, {"model": model})
    inputs, labels = recorded.truth(1, 0).tensors
    samples = Samples(recorded.space.to_model(inputs), labels)
    return sign_of_planting(recorded.model_at(recorded.folder.model), samples)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def test_honest_models_pass_the_devices_check(run):
    assert sign_in(run, network(), ADAM | {"rounds": 20, "client.lr": 0.01}) is None
    starts_at_zero = network()
    for parameter in starts_at_zero[1].parameters():
        nn.init.zeros_(parameter)
    assert sign_in(run, starts_at_zero) is None


@torch.no_grad()
def bins_along_one_direction():
    model = network()
    model[1].weight.fill_(1 / 64)
    model[1].bias.copy_(torch.linspace(-0.3, 0.3, 32))
    return model


def test_the_bins_of_robbing_the_fed_do_not(run):
    assert "all have one direction" in sign_in(run, bins_along_one_direction())
