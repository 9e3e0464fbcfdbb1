"""Holding a device's process to the memory that its owner allows."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedsim.core.errors import InputError, RefusalError
from fedsim.core.storage.atomic import write_atomically
from fedsim.runtimes.superlink.device_settings import FILE

logger = logging.getLogger(__name__)

_LOOKING_SECONDS = 0.02


class MemoryGuard:
    """No thread can stop another inside PyTorch, so the process starts anew, and refuses the work.

    A limit from the kernel would count address space, of which libraries reserve gigabytes.
    """

    def __init__(self, most_gb: float | None, state: Path) -> None:
        self._most_gb, self._note = most_gb, state / "too-large.txt"

    @contextmanager
    def watching(self, work: str | None) -> Iterator[None]:
        """`work` is the id of a message, or None while the device starts."""
        if self._most_gb is None:
            yield
            return
        with suppress(FileNotFoundError):
            if self._note.read_text() == work:
                raise RefusalError(self._excess)
        done = threading.Event()
        threading.Thread(target=self._watch, args=[work, done], daemon=True).start()
        try:
            yield
        finally:
            done.set()

    @property
    def _excess(self) -> str:
        return f"the work needs more than its owner's max_memory_gb of {self._most_gb:g}"

    def _watch(self, work: str | None, done: threading.Event) -> None:
        assert self._most_gb is not None
        process = psutil.Process()
        while process.memory_info().rss <= self._most_gb * 1e9:
            if done.wait(_LOOKING_SECONDS):
                return
        if work is None:
            logger.warning("Error: %s: max_memory_gb is too low to read the data. Raise it.", FILE)
            os._exit(InputError.exit_status)
        write_atomically(self._note, work)
        logger.warning("This device starts anew: %s.", self._excess)
        os.execv(sys.executable, sys.orig_argv)
