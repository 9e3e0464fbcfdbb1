"""A device's folder: its settings, its key, and the apps that its owner trusts."""

import re
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from pydantic import ValidationError

from fedsim.core.errors import InputError, did_you_mean
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.text_files import read_text
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.device_settings import FILE, DeviceSettings
from fedsim.runtimes.superlink.portable import write_files

TRUSTED, TOKEN = "trusted-apps.txt", "token.txt"


@dataclass(frozen=True)
class DeviceBundle:
    folder: Path

    @classmethod
    def create(
        cls, folder: Path, authority: Path, app: App, settings: DeviceSettings
    ) -> "DeviceBundle":
        folder.mkdir(mode=0o700, parents=True)
        for inner in ("data", "state"):
            (folder / inner).mkdir()
        (folder / FILE).write_text(settings.to_toml(), "utf-8")
        (folder / TRUSTED).write_text(
            f"# A digest a line. The first is that of app/.\n{app.digest}\n"
        )
        write_files(folder / "app", app.files)
        shutil.copy(authority, folder / keys.AUTHORITY)
        return cls(folder)

    @property
    def state(self) -> Path:
        return self.folder / "state"

    @property
    def offered(self) -> Path:
        """The last app that the device refused."""
        return self.state / "offered"

    def settings(self) -> DeviceSettings:
        path = self.folder / FILE
        if not path.is_file():
            raise InputError(
                f"{self.folder} is not a device's bundle: it has no {FILE}. Name one of the "
                "folders that `fedsim deploy init` wrote under devices/."
            )
        return read_settings(path)

    def key(self) -> EllipticCurvePrivateKey:
        """Made here at the first call. The bundles of formats 1 and 2 came with one."""
        if (self.folder / keys.DEVICE_KEY).exists():
            return keys.read_device_key(self.folder)
        if not (self.state / keys.DEVICE_KEY).exists():
            keys.write_device_key(self.state)
        return keys.read_device_key(self.state)

    def token(self) -> str | None:
        path = self.folder / TOKEN
        if not path.exists():
            return None
        if not re.fullmatch(r"[\w.-]+", token := read_text(path).strip(), re.ASCII):
            raise InputError(
                f"{path} is damaged. Put in it just what `fedsim deploy token` prints."
            )
        return token

    def trusted(self) -> list[str]:
        """The digests, oldest first."""
        path = self.folder / TRUSTED
        return re.sub(r"#.*", "", read_text(path)).lower().split() if path.exists() else []

    def trusts(self, app: App) -> bool:
        return app.digest in self.trusted()

    def trust(self, app: App) -> None:
        path = self.folder / TRUSTED
        earlier = read_text(path).splitlines() if path.exists() else []
        write_atomically(path, "\n".join([*earlier, app.digest, ""]))


def read_settings(path: Path) -> DeviceSettings:
    try:
        return DeviceSettings(**tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}. Write key = value, with text in quotes.") from error
    except ValidationError as error:
        problem = error.errors()[0]
        key, is_unknown = str(problem["loc"][0]), problem["type"] == "extra_forbidden"
        hint = did_you_mean(key, DeviceSettings.model_fields) if is_unknown else ""
        cause = "there is no such key" if is_unknown else problem["msg"]
        raise InputError(
            f"{path}: {key}: {cause.removeprefix('Value error, ')}. {hint or 'Correct it.'}"
        ) from error
