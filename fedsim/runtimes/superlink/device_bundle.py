"""A device's folder: its key, its settings, and the apps that its owner trusts."""

import json
import re
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ValidationError

from fedsim.core.accelerators import DeviceName, chosen_device
from fedsim.core.errors import InputError
from fedsim.core.options import Options
from fedsim.core.storage.text_files import read_text
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.portable import write_files

_SETTINGS, TRUSTED = "device.toml", "trusted-apps.txt"
_TEMPLATE = """\
# The server's address. This device connects to it, and opens no port beyond loopback.
server = {server}
# This device's own data: a file or a folder, relative to this file.
data = {data}
# Whether a run's [record] may copy this device's samples to the server.
allow_recording_samples = false
# Whether to refuse runs in which the server would see this device's own update.
require_secure_aggregation = false
# Whether to refuse a model that looks built to copy this device's samples into its update.
refuse_planted_weights = true
# Where this device trains: "cpu", "cuda", or "auto" for CUDA where there is one.
device = "auto"
"""


class DeviceSettings(Options):
    server: str
    data: Path = Path("data")
    allow_recording_samples: bool = False
    require_secure_aggregation: bool = False
    refuse_planted_weights: bool = True
    device: DeviceName = "auto"
    simulated: bool = False
    """Seeded noise, and state that the server may read and replace. Never for real data."""

    def device_here(self) -> torch.device:
        return chosen_device(self.device, f"device in {_SETTINGS}")


@dataclass(frozen=True)
class DeviceBundle:
    folder: Path

    @classmethod
    def create(
        cls,
        folder: Path,
        authority: Path,
        app: App,
        server: str,
        data: str,
        simulated: bool = False,
    ) -> tuple["DeviceBundle", bytes]:
        """The bundle, and its public key."""
        folder.mkdir(mode=0o700, parents=True)
        for inner in ("data", "state"):
            (folder / inner).mkdir()
        settings = _TEMPLATE.format(
            server=json.dumps(server), data=json.dumps(data, ensure_ascii=False)
        )
        (folder / _SETTINGS).write_text(settings + "simulated = true\n" * simulated, "utf-8")
        (folder / TRUSTED).write_text(
            f"# A digest a line. The first is that of app/.\n{app.digest}\n"
        )
        write_files(folder / "app", app.files)
        shutil.copy(authority, folder / keys.AUTHORITY)
        return cls(folder), keys.write_device_key(folder)

    @property
    def state(self) -> Path:
        return self.folder / "state"

    def settings(self) -> DeviceSettings:
        path = self.folder / _SETTINGS
        if not path.is_file():
            raise InputError(
                f"{self.folder} is not a device's bundle: it has no {_SETTINGS}. Name one of the "
                "folders that `fedsim deploy init` wrote under devices/."
            )
        try:
            return DeviceSettings(**tomllib.loads(read_text(path)))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path}: {error}. Write key = value, with text in quotes.") from error
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"{path}: {problem['loc'][0]}: {problem['msg']}. Correct it."
            ) from error

    def trusts(self, app: App) -> bool:
        path = self.folder / TRUSTED
        listed = re.sub(r"#.*", "", read_text(path)) if path.exists() else ""
        return app.digest in listed.lower().split()
