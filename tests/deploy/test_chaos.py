"""Runs on real devices behind a bad network, with seeded faults."""

import pytest
from chaos import behind_relays, survive
from deployments import NEEDS_NGINX, until
from support import assert_agree

pytestmark = [pytest.mark.slow, NEEDS_NGINX]

# In float64, since hundreds of rounds would magnify rounding. The spare weights make messages long.
NETWORK = """
import torch
from torch import nn


class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
        self.spare = nn.Parameter(torch.randn({spare}))
        self.double()

    def forward(self, inputs):
        return super().forward(inputs) * self.spare.square().mean()
"""
SECURE = {"strategy.name": "scaffold", "server.secure_aggregation": True}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with behind_relays(tmp_path_factory.mktemp("chaos"), NETWORK.format(spare=50_000)) as site:
        yield site


def test_short_faults_change_nothing_under_secure_aggregation(site, run):
    faults = [("dropped", 0)] * 6 + [
        ("cut", 0),
        ("delayed", 1),
        ("refusal", 1),
        ("device killed", 0),
    ]
    assert len(survive(site, run, "short", SECURE, faults)) == 10


@pytest.mark.alone
@pytest.mark.parametrize(
    ("name", "keys", "long_ones"),
    [
        ("admm", {"strategy.name": "fedadmm"}, [("silence", 35), ("server killed", 50)]),
        ("secure", SECURE, [("refusal", 70), ("server killed", 0)]),
        ("deadline", {"server.deadline": 3}, [("silence", 45), ("server killed", 0)]),
    ],
)
def test_after_every_fault_the_run_goes_on_within_30_s(name, keys, long_ones, site, run):
    faults = [("dropped", 0)] * 44 + [("cut", 0)] * 8 + [("delayed", 0.7)] * 4 + [("delayed", 12)]
    faults += [("swallowed", 0)] * 3 + [("silence", 2), ("refusal", 3)] + [("device killed", 0)] * 3
    waits = survive(site, run, name, keys, faults + long_ones)
    print(f"{len(waits)} faults; the longest waits: {sorted(waits)[-3:]}")
    assert len(waits) == 67
    assert max(waits)[0] < 30


def test_a_model_of_50_mb_crosses_a_slow_link_that_is_cut(tmp_path, run):
    with behind_relays(tmp_path, NETWORK.format(spare=6_250_000)) as site:
        relay, keys = site.relays["south"], {"rounds": 1}
        relay.bytes_a_second = 250_000  # so that the upload takes over three minutes
        folder = site.begin("large", keys)
        for direction in ("down", "up"):
            until(lambda direction=direction: relay.carried[direction] > 25e6, 400)
            relay.outage(35, is_silent=True)
        until(lambda: relay.carried["up"] > 50e6, 400)
        relay.bytes_a_second = None  # for the last evaluation
        site.finish(folder)
        assert relay.carried["up"] < 55e6  # it did not begin again
        assert_agree(folder, run(keys, site.root / "study.toml").folder, 1e-8)
