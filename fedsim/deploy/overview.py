"""The state of a deployment, as `fedsim deploy status` and the Prometheus endpoint give it."""

import time
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from fedsim.core.errors import printable
from fedsim.deploy import tokens
from fedsim.deploy.rotation import expiry
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.deploy.status import Status, duration, last_heard
from fedsim.deploy.submission import Progress, progress


@dataclass(frozen=True)
class DeviceState:
    online: bool
    heard: float | None
    version: str | None
    problem: str | None
    """Why it refuses, fails or cannot join."""
    resting_until: str | None
    epsilon: float | None
    max_epsilon: float | None

    @classmethod
    def of(cls, bundle: ServerBundle, status: Status, name: str, has_key: bool) -> "DeviceState":
        report, heard = status.reports.get(name, {}), status.heard.get(name)
        problem = printable(report.get("problem", ""))
        if not has_key:
            problem = _token_problem(tokens.expiry(bundle, name) or 0)
        elif heard and not report:
            problem = "it has an older fedsim than the server. Upgrade it"
        return cls(
            online=status.online.get(name, False),
            heard=heard,
            version=printable(report.get("version", "")) or None,
            problem=problem or None,
            resting_until=printable(report.get("resting_until", "")) or None,
            epsilon=report.get("epsilon"),
            max_epsilon=report.get("max_epsilon"),
        )

    @property
    def presence(self) -> str:
        return "online" if self.online else "offline"

    def describe(self, is_served: bool) -> str:
        has_budget = self.epsilon is not None and self.max_epsilon is not None
        parts = (
            f"resting until {self.resting_until}" if self.resting_until else self.presence,
            is_served and last_heard(self.heard),
            self.version,
            has_budget and f"epsilon {self.epsilon:.4g} of {self.max_epsilon:g}",
            self.problem,
        )
        return "; ".join(part for part in parts if part)


@dataclass(frozen=True)
class Overview:
    address: str
    is_running: bool
    status: Status
    certificate_ends: date
    devices: dict[str, DeviceState]
    runs: dict[str, Progress]

    @classmethod
    def of(cls, bundle: ServerBundle) -> "Overview":
        status = (published := bundle.status()) or Status(0, {})
        return cls(
            address=str(bundle.settings().address),
            is_running=published is not None,
            status=status,
            certificate_ends=expiry(bundle),
            devices={
                name: DeviceState.of(bundle, status, name, key is not None)
                for name, key in bundle.devices().items()
            },
            runs={run.folder.name: progress(run) for run in bundle.submissions()},
        )

    def to_json(self) -> dict[str, Any]:
        awaited = self.status.awaited
        return {
            "server": "running" if self.is_running else "stopped",
            "devices": {name: device.presence for name, device in self.devices.items()},
            "runs": {name: run._asdict() for name, run in self.runs.items()},
            "last_heard": self.status.heard,
            "details": {name: vars(device) for name, device in self.devices.items()},
            "awaited": awaited and {"run": self.status.run} | vars(awaited),
            "certificate_ends": str(self.certificate_ends),
        }

    def rows(self) -> list[list[str]]:
        state = "running" if self.is_running else "stopped"
        return [
            ["server", self.address, f"{state}; certificate until {self.certificate_ends}"],
            *(
                ["device", name, own.describe(self.is_running)]
                for name, own in self.devices.items()
            ),
            *(["run", name, f"{s}, round {r} of {n}"] for name, (s, r, n) in self.runs.items()),
        ]

    def waiting(self) -> str | None:
        if (awaited := self.status.awaited) is None:
            return None
        waited, names = duration(time.time() - awaited.since), ", ".join(awaited.devices)
        return f"{awaited.by} of {self.status.run} has waited {waited} for {names}."


def _token_problem(expires: float) -> str:
    day = datetime.fromtimestamp(expires).date()
    if time.time() < expires:
        return f"it has not enrolled yet, and its token is valid until {day}"
    return f"its token expired on {day}. Give it another, from `fedsim deploy token`"
