"""Reading and importing the user's files, as they are now or as a sweep froze them."""

import ast
import hashlib
import os
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import accumulate
from pathlib import Path
from types import CodeType, ModuleType

from fedsim.core.locations import is_users_file

_frozen_in: list[Path] = []


@contextmanager
def frozen_in(folder: Path) -> Iterator[None]:
    """In this block, a file stays as it was when any process first read it with `folder`."""
    _frozen_in.append(folder)
    try:
        with IMPORTS.watched():
            yield
    finally:
        _frozen_in.pop()


def source_of(path: Path) -> Path:
    """Where to read `path` from: itself, or its frozen copy."""
    if not _frozen_in:
        return path
    copy = _frozen_in[-1] / hashlib.sha256(bytes(path)).hexdigest()[:32] / path.name
    if not copy.exists() and path.is_file():
        copy.parent.mkdir(exist_ok=True)
        Path(shutil.copyfile(path, copy.with_name(f".{os.getpid()}"))).replace(copy)
    return copy


def read(path: Path) -> bytes:
    return source_of(path).read_bytes()


def checksum(file: Path) -> str:
    """A file's checksum. That of a Python file covers the sibling modules that it imports."""
    files = with_imports(file, file.parent, set()) if file.suffix == ".py" else [file]
    return f"{zlib.crc32(b''.join(map(read, files))):08x}"


def with_imports(file: Path, root: Path, seen: set[Path]) -> Iterator[Path]:
    if file in seen or not source_of(file).is_file():
        return
    seen.add(file)
    yield file
    for level, name in _imported_names(read(file)):
        place = file.parents[min(level, len(file.parents)) - 1] if level else root
        for part in filter(None, name.split(".")):
            place /= part
            if place.is_relative_to(root):
                yield from with_imports(place.with_name(f"{part}.py"), root, seen)
                yield from with_imports(place / "__init__.py", root, seen)


def imported_earlier(files: Iterable[Path]) -> dict[str, tuple[Path, int]]:
    """The user's modules that `files` name and this process has, each with file and checksum."""
    imported = (name for file in files for level, name in _imported_names(read(file)) if not level)
    names = {
        prefix
        for name in imported
        for prefix in accumulate(name.strip(".").split("."), "{}.{}".format)
    }
    paths = {name: _users_file(sys.modules.get(name)) for name in sorted(names)}
    return {
        name: IMPORTS.loaded.get(name) or (path, zlib.crc32(read(path)))
        for name, path in paths.items()
        if path is not None and source_of(path).is_file()
    }


@lru_cache(256)
def _imported_names(source: bytes) -> list[tuple[int, str]]:
    """The imported names, each with its number of leading dots."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []  # importing the file will say what is wrong with it
    return [
        (getattr(node, "level", 0), f"{getattr(node, 'module', None) or ''}.{alias.name}")
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compile the source. Cached bytecode misses an edit within a second of the last."""
        source = read(Path(self.path))
        IMPORTS.loaded[fullname] = Path(self.path), zlib.crc32(source)
        return compile(source, self.path, "exec", dont_inherit=True)


class _Imports:
    """A finder that gives a user's file the modules beside it, and not another project's.

    An installed package of the same name still comes first.
    """

    def __init__(self) -> None:
        self.loaded: dict[str, tuple[Path, int]] = {}
        """The file and checksum of each of the user's modules that came through here."""
        self._folder_of: dict[str, Path] = {}
        self._watchers = 0

    @contextmanager
    def watched(self) -> Iterator[None]:
        """In this block, this finder imports all of the user's modules, wherever they lie."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1

    def evict_stale(self, file: Path) -> bool:
        """Forget the modules that `file` imports if any is another's or has been edited."""
        _, *beside = with_imports(file, file.parent, set())
        tops = {path.relative_to(file.parent).parts[0].removesuffix(".py") for path in beside}
        self._folder_of |= dict.fromkeys(tops, file.parent)
        present = {
            name: path
            for name, module in (list(sys.modules.items()) if tops else [])
            if name.partition(".")[0] in tops and (path := _users_file(module))
        }
        if all(self._is_current(name, path, file.parent) for name, path in present.items()):
            return False
        stale = {name.partition(".")[0] for name in present}
        for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
            del sys.modules[name]
        return True

    def _is_current(self, name: str, path: Path, folder: Path) -> bool:
        own = folder.joinpath(*name.split("."))
        if path.resolve() not in (
            own.with_suffix(".py").resolve(),
            (own / "__init__.py").resolve(),
        ):
            return False
        now = path, zlib.crc32(read(path))
        return self.loaded.setdefault(name, now) == now

    def serves(self, name: str, module: object) -> bool:
        """Whether `module` is one that a user's file imports from beside itself."""
        folder = self._folder_of.get(name.partition(".")[0])
        if folder is None:
            return False
        file = _users_file(module)
        is_namespace = getattr(getattr(module, "__spec__", None), "origin", "") is None
        return is_namespace if file is None else file.resolve().is_relative_to(folder)

    def forget(self, folder: Path) -> None:
        self._folder_of = {n: f for n, f in self._folder_of.items() if not f.is_relative_to(folder)}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._watchers and name.partition(".")[0] not in self._folder_of:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if name in self._folder_of and (spec is None or _is_users(spec)):
            spec = PathFinder.find_spec(name, [str(self._folder_of[name])]) or spec
        if spec is not None and type(spec.loader) is SourceFileLoader and _is_users(spec):
            spec.loader = _Loader(name, str(spec.origin))
        return spec


def _is_users(spec: ModuleSpec) -> bool:
    return spec.origin is None or is_users_file(Path(spec.origin))


def _users_file(module: object) -> Path | None:
    path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    return path if is_users_file(path) else None


IMPORTS = _Imports()
