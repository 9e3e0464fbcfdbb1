"""Seeded faults of the network and the processes, inflicted on a real deployment."""

import random
import time
from contextlib import ExitStack, closing, contextmanager

from deployments import NAMES, NETWORK, Deployment, rounds_of, until
from relay import Relay
from support import assert_agree


@contextmanager
def behind_relays(root, network=NETWORK):
    site = Deployment(root, network)
    with ExitStack() as stack:
        site.relays = {name: stack.enter_context(closing(Relay(site.port))) for name in NAMES}
        site.routes = {name: relay.port for name, relay in site.relays.items()}
        yield stack.enter_context(site.running())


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


def survive(site, run, name, keys, faults, tolerance=1e-8):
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
    assert_agree(folder, run(plain, site.root / "study.toml").folder, tolerance)
    return waits
