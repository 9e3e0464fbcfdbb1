"""Where things are: the user's cache and state, and her Python files as against installed ones."""

import os
import site
import sysconfig
from functools import cache
from pathlib import Path

_PLUGIN_PACKAGES = ("attacks", "games", "scenarios", "strategies")


def cache_folder(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("FEDSIM_CACHE") or Path(root) / "fedsim") / name


def state_folder(name: str) -> Path:
    """Unlike the cache, it is never shared with other users, and is not there to be deleted."""
    root = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (root if root.is_absolute() else Path.home() / ".local" / "state") / "fedsim" / name


@cache
def _installed_folders() -> tuple[Path, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["scripts"], site.getusersitepackages()]
    folders += site.getsitepackages()
    return tuple(folder.resolve() for folder in [*map(Path, folders), *_own_folders()])


def _own_folders() -> list[Path]:
    """In a source checkout, the plugin packages lie beside fedsim's folder and not in it."""
    package = Path(__file__).parents[1]
    outside = [name for name in _PLUGIN_PACKAGES if not (package / name).is_dir()]
    return [package, *(package.parent / name for name in outside)]


@cache  # sending code to a worker asks this of every imported module
def is_users_file(path: Path) -> bool:
    """Whether `path` is Python source outside the standard library, site-packages and fedsim."""
    if path.suffix != ".py" or not path.is_absolute():
        return False
    resolved = path.resolve()
    if {"site-packages", "dist-packages"} & set(resolved.parts):  # perhaps another environment's
        return False
    return not any(resolved.is_relative_to(folder) for folder in _installed_folders())
