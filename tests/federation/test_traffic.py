import pytest
from fedsim.strategies.easgd import EASGD
from support import blobs
from torch import nn

import fedsim

# 18 + 6 parameters and 6 running statistics of 4 bytes, and a counter of 8.
MODEL, FLOATS, COUNTER = 96, 24, 8
WHOLE = MODEL + FLOATS + COUNTER
PRIVATE = {"privacy.noise_multiplier": 1, "privacy.noise_at": "client"}
TOP = {"compression.kind": "top-k", "compression.fraction": 0.25}


def first_round(run, keys, **arguments):
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    keys = {"rounds": 1, "partition.clients": 3} | keys
    return run(keys, model=model, data=blobs(), **arguments).metrics[0]


@pytest.mark.parametrize(
    ("name", "keys", "down", "up"),
    [
        ("fedavg", {}, WHOLE, WHOLE),
        ("fedavg", PRIVATE, WHOLE, MODEL),
        ("scaffold", TOP, WHOLE + MODEL, 2 * 6 * 8 + FLOATS + COUNTER),
        ("fedadmm-insa", {}, WHOLE, WHOLE + MODEL + 8),
        ("fedadmm-cohort", {}, WHOLE + 2 * 4, WHOLE),
        ("flwr:FedMedian", TOP, WHOLE, 6 * 8 + FLOATS + COUNTER),
        ("isgd", {}, WHOLE, WHOLE),
        ("fedadmm", PRIVATE | TOP, WHOLE, 6 * 8),
        ("easgd", {}, WHOLE, WHOLE),
        ("langevin-preconditioned", {}, WHOLE, WHOLE),
        ("langevin-nonreversible", {}, WHOLE, WHOLE),
        ("local-only", TOP, 0, 0),
        ("centralized", {}, 0, 0),
    ],
)
def test_a_clients_bytes(name, keys, down, up, run):
    row = first_round(run, keys | {"strategy.name": name})
    assert (row["bytes_down"], row["bytes_up"]) == (3 * down, 3 * up)


def test_a_client_with_its_own_model_pays_for_the_servers_only_if_it_reads_it(run):
    class Pulled(EASGD):
        def train(self, cohort, z):
            x = cohort.received["model"]
            return fedsim.Update({"step": cohort.descend(x, fedsim.Pull(z, 0.1)) - x})

    assert first_round(run, {}, strategy=Pulled())["bytes_down"] == 3 * (WHOLE + MODEL)


@pytest.mark.parametrize(("name", "transfer"), [("local-only", 0), ("isgd", 2)])
def test_the_clock_follows_the_bytes(name, transfer, run):
    second = WHOLE * 8e-6
    keys = {"strategy.name": name, "devices.upload": second, "devices.download": second}
    row = first_round(run, keys | {"devices.speed": 24})
    assert row["simulated_seconds"] == pytest.approx(1 + transfer)
