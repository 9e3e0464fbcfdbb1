"""Child processes that cannot outlive this one."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from fedsim.core.errors import RunError
from fedsim.core.logs import rotating_log

# The pipe on standard input closes however this process ends, and the child's group is then told.
_WATCHDOG = 'exec 3<&0; (read -r _ <&3; kill 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_GRACE_SECONDS = 15


class Child:
    def __init__(
        self, name: str, command: Sequence[object], log: Path, environment: Mapping[str, str] = {}
    ) -> None:
        self._name, self.log = name, log
        self._process = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, "sh", *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **environment},
            start_new_session=True,
        )
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()

    def _copy_output(self) -> None:
        assert self._process.stdout is not None
        with closing(rotating_log(self.log)) as log, self._process.stdout as lines:
            for line in lines:
                log.emit(logging.makeLogRecord({"msg": line.decode(errors="replace").rstrip()}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()
        try:
            self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def dismiss(self) -> None:
        """Ask it to end, without waiting."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def send(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def require_alive(self) -> None:
        if not self.alive:
            self._copier.join(1)
            last_words = "\n".join(self.log.read_text(errors="replace").splitlines()[-12:])
            raise RunError(
                f"{self._name} ended with status {self._process.returncode}.\n{last_words}"
            )
