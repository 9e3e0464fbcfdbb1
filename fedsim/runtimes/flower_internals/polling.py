"""Flower's clients, with short waits in place of its fixed ones of 1 to 3 seconds."""

import os
import time

from flwr.supercore.inflatable.inflatable_utils import (
    pull_and_inflate_object_from_tree,
    pull_objects,
)

_SHORTEST = 0.02
_SHARE = 0.1


class Patience:
    """Polls often at first, and later so that a tenth of the time waited is lost at most."""

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._since = time.monotonic()

    def next_wait(self) -> float:
        return min(self._longest, max(_SHORTEST, _SHARE * (time.monotonic() - self._since)))


def prepare_clients() -> None:
    """Retry soon for an object that is still being uploaded, and reach loopback with no proxy."""
    for function in (pull_objects, pull_and_inflate_object_from_tree):
        assert function.__kwdefaults__ is not None
        function.__kwdefaults__["initial_backoff"] = _SHORTEST
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    if "127.0.0.1" not in exempt and exempt != "*":
        os.environ["no_proxy"] = f"{exempt},127.0.0.1"
