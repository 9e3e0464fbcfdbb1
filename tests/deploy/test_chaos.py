"""Runs on real devices behind a bad network, with seeded faults."""

import random
import time
from contextlib import ExitStack, closing, contextmanager

import pytest
from deployments import NAMES, NEEDS_NGINX, Deployment, rounds_of, until
from relay import Relay
from support import assert_agree

pytestmark = [pytest.mark.xdist_group("chaos"), NEEDS_NGINX]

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


@contextmanager
def behind_relays(root, spare):
    site = Deployment(root, NETWORK.format(spare=spare))
    with ExitStack() as stack:
        site.relays = {name: stack.enter_context(closing(Relay(site.port))) for name in NAMES}
        site.routes = {name: relay.port for name, relay in site.relays.items()}
        yield stack.enter_context(site.running())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with behind_relays(tmp_path_factory.mktemp("chaos"), 50_000) as site:
        yield site


def inflict(site, kind, seconds, choices):
    """Returns once the network and the processes are back."""
    name, direction = choices.choice(NAMES), choices.choice(["up", "down"])
    time.sleep(0.3 * choices.random())
    if kind in ("dropped", "swallowed", "delayed"):
        site.relays[name].strike(kind, direction, choices.randrange(12), seconds)
    elif kind == "cut":
        site.relays[name].cut()
    elif kind in ("silence", "refusal"):
        site.relays[name].outage(seconds, is_silent=kind == "silence")
    else:
        site.kill(name := "server" if kind == "server killed" else name)
        time.sleep(seconds)
        site.start(name)


def survive(site, run, name, keys, faults):
    """The seconds from each fault's end until a round that began afterwards was done."""
    folder, choices, waits = site.begin(name, keys | {"rounds": 10**6}), random.Random(name), []
    until(lambda: rounds_of(folder))
    for kind, seconds in choices.sample(faults, len(faults)):
        inflict(site, kind, seconds, choices)
        since, wanted = time.monotonic(), rounds_of(folder) + 2
        until(lambda wanted=wanted: rounds_of(folder) >= wanted)
        waits.append((time.monotonic() - since, kind))
    rows = site.wind_up(folder)
    assert [row["participants"] for row in rows] == [NAMES] * len(rows)
    plain = keys | {
        "rounds": len(rows),
        "server.secure_aggregation": False,
        "server.deadline": None,
    }
    assert_agree(folder, run(plain, site.root / "study.toml").folder, 1e-8)
    return waits


def test_lost_requests_and_answers_change_nothing(site, run):
    faults = [("dropped", 0)] * 6 + [
        ("cut", 0),
        ("delayed", 1),
        ("refusal", 1),
        ("device killed", 0),
    ]
    assert len(survive(site, run, "short", SECURE, faults)) == 10


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_model_of_50_mb_crosses_a_slow_link_that_is_cut(tmp_path, run):
    with behind_relays(tmp_path, 6_250_000) as site:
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
