"""Noticing that a file which a scenario names has changed. The data has a checksum of its own."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.core import user_code, user_files
from fedsim.core.errors import abridge
from fedsim.core.options import dotted
from fedsim.experiments.run_folder import RunFolder

logger = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class Fingerprints:
    """The fields are keys of run.json."""

    file_checksums: dict[str, str]
    """By the key that names the file."""
    import_checksums: dict[str, str]
    """By module: those of the user's that the files brought in from elsewhere."""

    @classmethod
    def of(cls, document: dict[str, Any]) -> "Fingerprints":
        files = named_files(document)
        imported = [user_code.imports_from_elsewhere(file) for file in files.values()]
        return cls(
            {key: user_files.checksum(file) for key, file in files.items()},
            {name: checksum for own in imported for name, checksum in own.items()},
        )

    def changed_since(self, manifest: dict[str, Any], document: dict[str, Any]) -> list[str]:
        values = dotted(document)
        keys = _differing(manifest.get("file_checksums", {}), self.file_checksums)
        modules = _differing(manifest.get("import_checksums", {}), self.import_checksums)
        return [*(values[key] for key in keys), *(f"the module {name}" for name in modules)]


def mention_changed_files(folder: RunFolder, document: dict[str, Any]) -> None:
    """For one who builds the run's model again."""
    manifest = folder.read_json(folder.manifest)
    with folder.reading():
        changed = Fingerprints.of(document).changed_since(manifest, document)
    if changed:
        logger.warning("The model may not be the run's own: %s changed since.", abridge(changed))


def _differing(stored: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name, checksum in now.items() if stored.get(name, checksum) != checksum]
