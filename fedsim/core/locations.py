"""Where things are: the user's cache, and her own Python files as against installed ones."""

import os
import site
import sysconfig
from functools import cache
from pathlib import Path


def cache_folder(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("FEDSIM_CACHE") or Path(root) / "fedsim") / name


@cache
def _installed_folders() -> tuple[Path, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["scripts"], site.getusersitepackages()]
    folders += [*site.getsitepackages(), str(Path(__file__).parents[1])]
    return tuple(Path(folder).resolve() for folder in folders)


def is_users_file(path: Path) -> bool:
    """Whether `path` is Python source outside the standard library, site-packages and fedsim."""
    if path.suffix != ".py" or not path.is_absolute():
        return False
    resolved = path.resolve()
    if {"site-packages", "dist-packages"} & set(resolved.parts):  # perhaps another environment's
        return False
    return not any(resolved.is_relative_to(folder) for folder in _installed_folders())
