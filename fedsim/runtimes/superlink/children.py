"""Child processes that cannot outlive this one."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from fedsim.core.errors import RunError

# The pipe on standard input closes however this process ends, and the child's group is then told.
_WATCHDOG = 'exec 3<&0; (read -r _ <&3; kill 0) & exec "$@" </dev/null 3<&-'
_GRACE_SECONDS = 15
_QUIET_FLOWER = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


class Child:
    def __init__(
        self, name: str, command: Sequence[object], log: Path, environment: Mapping[str, str] = {}
    ) -> None:
        self._name, self.log = name, log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                ["sh", "-c", _WATCHDOG, "sh", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **environment},
                start_new_session=True,
            )

    @classmethod
    def of_flower(cls, program: str, options: Mapping[str, object], home: Path) -> Self:
        """An option whose value is True is a flag."""
        command = [sys.executable, "-P", "-m", "fedsim.runtimes.flower_internals.launch", program]
        command += [f"--{n}" if value is True else f"--{n}={value}" for n, value in options.items()]
        environment = _QUIET_FLOWER | {"FLWR_HOME": str(home)}
        return cls(f"Flower's {program}", command, home / f"{program}.log", environment)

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

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def require_alive(self) -> None:
        if not self.alive:
            last_words = "\n".join(self.log.read_text(errors="replace").splitlines()[-12:])
            raise RunError(
                f"{self._name} ended with status {self._process.returncode}.\n{last_words}"
            )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
