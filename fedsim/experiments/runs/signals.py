"""Stopping cleanly on Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(KeyboardInterrupt):
    """A signal ended the run."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


class Signals:
    """Turns Ctrl-C and SIGTERM into `Interrupted`, but never while state is being stored.

    A second signal is obeyed at once, wherever it falls: every file is written atomically.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferring = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # only the main thread gets signals
            return
        before = {n: signal.signal(n, self._receive) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Let this block finish, and only then act on a signal that came during it."""
        already = self.received
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if already is None and self.received is not None:
            raise Interrupted(self.received)

    def _receive(self, number: int, _: FrameType | None) -> None:
        repeated, self.received = self.received is not None, number
        if repeated or not self._deferring:
            raise Interrupted(number)
