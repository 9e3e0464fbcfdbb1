"""Waits that are short at first, in place of Flower's fixed ones of 1 to 3 seconds."""

import time

_SHORTEST = 0.04
_SHARE = 0.1


class Patience:
    """Polls often at first, and later so that a tenth of the time waited is lost at most."""

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._since = time.monotonic()

    def next_wait(self) -> float:
        return min(self._longest, max(_SHORTEST, _SHARE * (time.monotonic() - self._since)))
