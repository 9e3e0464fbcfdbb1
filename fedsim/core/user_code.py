"""Loading the objects that a scenario names as "file.py:name"."""

import importlib.util
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType
from typing import Any

from fedsim.core import user_files
from fedsim.core.errors import InputError, blame_input, suggest
from fedsim.core.user_files import IMPORTS

_REFERENCE = re.compile(r".+\.py:\w+")
LOADED_PREFIX = "_fedsim_user_"
"""Of the names of the modules that `load` makes, which no other process can import."""
LIVE, _HUB = "python:", "hf:"
_plugins: set[str] = set()
_imported_by: dict[Path, dict[str, tuple[Path, int]]] = {}


def is_reference(value: object) -> bool:
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def without_name(value: str) -> str:
    """The file of a reference, or the folder of "hf:/folder"; any other text as it is."""
    if is_reference(value):
        return value.rpartition(":")[0]
    return value.removeprefix(_HUB) if Path(value.removeprefix(_HUB)).is_absolute() else value


def anchor_local_copy(name: str, folder: Path) -> str:
    """ "hf:FOLDER" with that made absolute, if it is a path and no name on the hub."""
    rest = name.removeprefix(_HUB)
    if rest in (name, ""):
        return name
    path = anchor_path(rest, folder)
    return f"{_HUB}{path}" if path.exists() or rest.startswith((".", "~")) else name


def live_name(value: object) -> str:
    """What a run folder records in place of an object that was passed in from Python."""
    return f"{LIVE}{getattr(value, '__name__', type(value).__name__)}"


def is_live(name: str) -> bool:
    return name.startswith(LIVE)


def anchor(reference: str, folder: Path) -> str:
    """`reference` with its file made absolute, taking a relative one from `folder`."""
    file, _, name = reference.rpartition(":")
    return f"{anchor_path(file, folder)}:{name}"


def anchor_path(path: str, folder: Path) -> Path:
    """`path` made absolute; one typed with Windows' backslashes is found too."""
    as_typed = (folder / Path(path).expanduser()).resolve()
    with_slashes = (folder / Path(path.replace("\\", "/")).expanduser()).resolve()
    return with_slashes if with_slashes.exists() and not as_typed.exists() else as_typed


def load(reference: str, key: str) -> Any:
    """The function or class that `reference` names. Errors cite the scenario's `key`."""
    file, _, name = reference.rpartition(":")
    path = Path(file)
    if not user_files.source_of(path).is_file():
        raise InputError(
            f"{key}: there is no file {path}. In a scenario file a path is relative to that "
            "file; on the command line, to the current folder."
        )
    with blame_input(f"{key}: importing {path} failed", "Correct the file."):
        module = _import(path)
    found = getattr(module, name, None)
    if not callable(found):
        defined = [
            candidate
            for candidate, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        hint = suggest(name, defined) if defined else "Define it there."
        raise InputError(f"{key}: {path} has no function or class '{name}'. {hint}")
    return found


def imports_from_elsewhere(file: Path) -> dict[str, str]:
    """A checksum for each of the user's modules that loading `file` brought in, beyond those that
    its import statements find beside it."""
    if file not in _imported_by:
        return {}
    beside = set(user_files.with_imports(file, file.parent, set()))
    modules = (user_files.imported_earlier(beside) | _imported_by[file]).items()
    return {name: f"{checksum:08x}" for name, (path, checksum) in modules if path not in beside}


def load_installed(entry: EntryPoint) -> Any:
    if not entry.module.startswith("fedsim."):
        _plugins.add(entry.module)
    return entry.load()


def has_run() -> bool:
    """Whether this process has loaded any file or plugin of the user's."""
    return bool(_plugins) or any(name.startswith(LOADED_PREFIX) for name in list(sys.modules))


@contextmanager
def fresh_modules() -> Iterator[None]:
    """In this block the user's files are run anew when loaded, as in a new process."""

    def take_out() -> dict[str, ModuleType]:
        imported = {name for modules in _imported_by.values() for name in modules}
        names = [
            name
            for name, module in list(sys.modules.items())
            if name.startswith(LOADED_PREFIX) or name in imported or IMPORTS.serves(name, module)
        ]
        return {name: sys.modules.pop(name) for name in names}

    earlier = take_out()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(earlier)


def forget(folder: Path) -> None:
    """Drop what was imported from `folder`, so that other files of those names can be loaded."""
    for name, module in list(sys.modules.items()):
        if Path(getattr(module, "__dict__", {}).get("__file__") or "").is_relative_to(folder):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(folder)]
    IMPORTS.forget(folder)


def _import(path: Path) -> ModuleType:
    # The name hashes path and content: it shadows no package, and a notebook sees the file's edits.
    name = f"{LOADED_PREFIX}{zlib.crc32(bytes(path)):08x}_{user_files.checksum(path)}"
    if not IMPORTS.evict_stale(path) and name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files that it imports from beside itself
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    before = set(sys.modules)
    try:
        with IMPORTS.watched():
            exec(compile(user_files.read(path), str(path), "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    new = {n: found for n, found in IMPORTS.loaded.items() if n in sys.modules and n not in before}
    _imported_by.setdefault(path, {}).update(new)
    return module
