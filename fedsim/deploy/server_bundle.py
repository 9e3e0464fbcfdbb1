"""The server's folder. Commands talk to a running server through it, and through no port."""

import json
import re
import time
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError, suggest
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.text_files import read_text
from fedsim.deploy.addresses import Address
from fedsim.deploy.status import Awaited, Status

_SILENT_SECONDS = 20
PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")


def require_plain_name(name: str) -> None:
    if name == "server":
        raise InputError("The name 'server' is the server's own. Choose another.")
    if not PLAIN_NAME.fullmatch(name):
        raise InputError(
            f"'{name}' cannot be a name here. Use lower-case letters, digits, - and _."
        )


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(64), name)


@dataclass(frozen=True)
class Submission:
    """A run that was asked for. It is `queued` until it ends, so a restarted server resumes it."""

    folder: Path

    @property
    def scenario(self) -> Path:
        return self.folder / "submitted" / "scenario.toml"

    @property
    def start_with(self) -> Path:
        """If it exists, it has the number of devices that suffice to begin."""
        return self.folder / "submitted" / "start-with.txt"

    @property
    def queued(self) -> Path:
        return self.folder / "queued"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def error(self) -> Path:
        return self.folder / "error.txt"

    def owed_model(self) -> list[str]:
        """The devices that have yet to get the finished model."""
        path = self.folder / "undelivered.txt"
        return path.read_text().split() if path.exists() else []

    def owe_model(self, names: list[str]) -> None:
        if names:
            write_atomically(self.folder / "undelivered.txt", "\n".join([*names, ""]))
        else:
            (self.folder / "undelivered.txt").unlink(missing_ok=True)


@dataclass(frozen=True)
class ServerSettings:
    """server.toml."""

    host: str
    port: int
    device_data: str
    """Where a new device looks for its data."""
    max_samples: int | None
    """So many samples any device may claim, however few the others have. None: any number."""

    @property
    def address(self) -> Address:
        """Where devices reach the server."""
        return Address(self.host, self.port)


@dataclass(frozen=True)
class ServerBundle:
    folder: Path

    @classmethod
    def existing(cls, folder: Path) -> "ServerBundle":
        for place in (folder, folder / "server"):
            if (place / "server.toml").is_file():
                return cls(place.resolve())
        raise InputError(
            f"{folder} is not a server's bundle: it has no server.toml. Name the folder that "
            "`fedsim deploy init` wrote."
        )

    @property
    def scenario(self) -> Path:
        return self.folder / "scenario" / "scenario.toml"

    @property
    def app(self) -> Path:
        return self.folder / "app"

    @property
    def held_out(self) -> Path:
        return self.folder / "held-out.safetensors"

    @property
    def device_settings(self) -> Path:
        """The device.toml that `add` gives a new device."""
        return self.folder / "new-device.toml"

    @property
    def next_certificates(self) -> Path:
        return self.folder / "next-certificates"

    def settings(self) -> ServerSettings:
        path = self.folder / "server.toml"
        try:
            values = tomllib.loads(read_text(path))
            host, port, data = str(values["host"]), int(values["port"]), str(values["device_data"])
            most = int(values["max_samples"]) if "max_samples" in values else None
            return ServerSettings(host, port, data, most)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} needs host, port and device_data, and a number for any max_samples "
                f"({error}). Correct it."
            ) from error

    def device_file(self, name: str, kind: str) -> Path:
        return self.folder / "devices" / f"{name}.{kind}"

    def devices(self) -> dict[str, bytes | None]:
        """Each device's public key, or None until it enrols; in the natural order of the names."""
        keys = {
            path.stem: read_text(path).encode() for path in self.folder.glob("devices/[!.]*.pub")
        }
        invited = (path.stem for path in self.folder.glob("devices/[!.]*.token"))
        return {name: keys.get(name) for name in sorted({*keys, *invited}, key=natural_order)}

    def require_device(self, name: str) -> None:
        if name not in self.devices():
            raise InputError(f"There is no device '{name}'. {suggest(name, self.devices())}")

    def revoke(self, name: str) -> None:
        self.require_device(name)
        self.device_file(name, "token").unlink(missing_ok=True)
        if (key := self.device_file(name, "pub")).exists():
            key.replace(self.device_file(name, "revoked"))

    def submissions(self) -> list[Submission]:
        """Oldest first."""
        found = sorted(self.folder.glob("runs/[!.]*/submitted"), key=lambda p: p.stat().st_mtime_ns)
        return [Submission(path.parent) for path in found]

    def submission(self, name: str) -> Submission:
        known = {submission.folder.name: submission for submission in self.submissions()}
        if (name := Path(name).name) not in known:
            hint = suggest(name, known) if known else "Submit one."
            raise InputError(f"The server has no run '{name}'. {hint}")
        return known[name]

    def publish(self, status: Status | None) -> None:
        """None says that the server has stopped."""
        if status is None:
            (self.folder / "status.json").unlink(missing_ok=True)
        else:
            write_atomically(self.folder / "status.json", json.dumps(asdict(status)))

    def status(self) -> Status | None:
        """None unless the server is running."""
        try:
            values: dict[str, Any] = json.loads((self.folder / "status.json").read_text())
        except FileNotFoundError:
            return None
        awaited = values.pop("awaited", None)
        status = Status(**values, awaited=awaited and Awaited(**awaited))
        return status if time.time() - status.time < _SILENT_SECONDS else None
