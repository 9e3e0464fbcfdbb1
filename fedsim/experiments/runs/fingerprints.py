"""Noticing that a run's files or objects have changed. The data has a checksum of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedsim.core import user_code, user_files
from fedsim.core.object_checksum import object_checksum
from fedsim.core.options import dotted
from fedsim.experiments.run_folder import RunFolder

LIVE_KEYS = {
    "model": "model.name",
    "data": "data.name",
    "strategy": "strategy.name",
    "loss": "model.loss",
}
"""The arguments that take Python objects, and the key that each stands in for."""
_BESIDE_THE_DATA = ("data.augment", "data.collate")


def named_paths(document: dict[str, Any]) -> dict[str, Path]:
    """The files and folders of a checked scenario, by the key that names each."""
    texts = {key: value for key, value in dotted(document).items() if isinstance(value, str)}
    paths = {key: Path(user_code.without_name(value)) for key, value in texts.items()}
    return {key: path for key, path in paths.items() if path.is_absolute()}


def named_files(document: dict[str, Any]) -> dict[str, Path]:
    """Those that are files, and not the data's."""
    return {
        key: path
        for key, path in named_paths(document).items()
        if (key in _BESIDE_THE_DATA or not key.startswith("data."))
        and user_files.source_of(path).is_file()
    }


def without_folders(document: dict[str, Any]) -> dict[str, Any]:
    """The values by dotted key, in a form that stays the same when the files move."""
    paths = named_paths(document)
    return {
        key: Path(value).name if key in paths or user_code.is_reference(value) else value
        for key, value in dotted(document).items()
    }


def object_checksums(live: Mapping[str, Any]) -> dict[str, str]:
    """By argument. The weights that a run stores do not count, since a resume replaces them."""
    return {
        argument: object_checksum(value, shapes_only=_stored_tensors(argument, value))
        for argument, value in live.items()
        if argument != "data"
    }


def _stored_tensors(argument: str, value: object) -> list[Tensor]:
    if not isinstance(value, nn.Module):
        return []
    if argument == "loss":
        return [parameter for parameter in value.parameters() if parameter.requires_grad]
    return [v for v in value.state_dict(keep_vars=True).values() if isinstance(v, Tensor)]


@dataclass(frozen=True)
class Fingerprints:
    """The fields are keys of run.json."""

    file_checksums: dict[str, str]
    """By the key that names the file."""
    import_checksums: dict[str, str]
    """By module: those of the user's that the files brought in from elsewhere."""
    objects: dict[str, str] = field(default_factory=dict)
    """Of the objects from Python, by argument. A sweep adds their weights: "model weights"."""
    start_checksum: str | None = None
    """Of the model in `model.start_from`. Only a sweep compares it: a run has its own copy."""

    @classmethod
    def of(cls, document: dict[str, Any]) -> "Fingerprints":
        files = named_files(document)
        imported = [user_code.imports_from_elsewhere(file) for file in files.values()]
        earlier = document["model"].get("start_from")
        start = earlier and RunFolder(Path(earlier)).model
        return cls(
            {key: user_files.checksum(file) for key, file in files.items()},
            {name: checksum for own in imported for name, checksum in own.items()},
            start_checksum=user_files.checksum(start) if start and start.is_file() else None,
        )

    def with_objects(self, checksums: dict[str, str], document: dict[str, Any]) -> "Fingerprints":
        """An installed strategy needs none: the scenario has its name and its options."""
        is_installed = not user_code.is_live(document["strategy"]["name"])
        kept = {k: v for k, v in checksums.items() if not (k == "strategy" and is_installed)}
        return replace(self, objects=kept)

    def changed_since(self, manifest: dict[str, Any], document: dict[str, Any]) -> list[str]:
        values = dotted(document)
        keys = _differing(manifest.get("file_checksums", {}), self.file_checksums)
        modules = _differing(manifest.get("import_checksums", {}), self.import_checksums)
        objects = _differing(manifest.get("objects", {}), self.objects)
        return [
            *(values[key] for key in keys),
            *(f"the module {name}" for name in modules),
            *map(describe_object, objects),
        ]


def describe_object(argument: str) -> str:
    return f"the {argument} from Python"


def _differing(stored: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name, checksum in now.items() if stored.get(name, checksum) != checksum]
