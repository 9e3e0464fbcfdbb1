"""Finding a run's files after its project was moved, renamed or copied."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedsim.core import user_code, user_files
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.fingerprints import named_paths


def relative_paths(document: dict[str, Any], folder: Path) -> dict[str, str]:
    """For run.json: each path of the scenario, with the way to it from the run folder."""
    paths = named_paths(document).values()
    return {str(path): os.path.relpath(path, folder.resolve()) for path in paths}


def relocated(document: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """A run's stored scenario, naming the files that came along with the folder where they did."""
    manifest, paths = folder.read_json(folder.manifest), named_paths(document)
    moved: dict[str, Path] = {}
    with folder.reading():
        ways, checksums = manifest.get("relative_paths", {}), manifest.get("file_checksums", {})
        # The data comes last: it has no checksum of a file, so the others show whether it moved.
        for key in sorted(paths, key=lambda key: key not in checksums):
            path, found = paths[key], None
            if str(path) in ways:
                found = Path(os.path.normpath(folder.path.resolve() / ways[str(path)]))
            if found is None or not _is_there(found):
                is_copy = found is None and (key in checksums or bool(moved))
                may_search = is_copy or not _is_there(path)
                found = _search(path, folder.path, checksums.get(key)) if may_search else None
            if found not in (None, path):
                moved[key] = found
    return _with_paths(document, moved)


def _search(path: Path, folder: Path, checksum: str | None) -> Path | None:
    """For a run that does not know the way. Data found here is checked once it has been read."""
    for place in _places(path, folder):
        if _is_there(place) and (
            checksum is None or (place.is_file() and user_files.checksum(place) == checksum)
        ):
            return place
    return None


def _places(path: Path, folder: Path) -> Iterator[Path]:
    """Each end of `path` under each folder above the run, up to one that holds `path` itself."""
    for above in (*folder.absolute().parents, *folder.resolve().parents):
        if not path.is_relative_to(above):
            yield from (above.joinpath(*path.parts[n:]) for n in range(1, len(path.parts)))


def _with_paths(table: dict[str, Any], paths: dict[str, Path], prefix: str = "") -> dict[str, Any]:
    def value_of(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _with_paths(value, paths, f"{key}.")
        if key not in paths:
            return value
        return value.replace(user_code.without_name(value), str(paths[key]), 1)

    return {name: value_of(f"{prefix}{name}", value) for name, value in table.items()}


def _is_there(path: Path) -> bool:
    """`Path.exists` raises for a place in someone else's home folder."""
    return os.access(path, os.F_OK)
