"""A scenario's sections with the files that they name, ready to be moved to another machine."""

from pathlib import Path
from typing import Any

from fedsim.core import user_code, user_files
from fedsim.core.errors import InputError

Files = dict[str, bytes]


def portable(document: dict[str, Any], code_only: bool = False) -> tuple[dict[str, Any], Files]:
    """The document with each path cut to a bare name, and the files by those names.

    Python files bring those that they import from beside them. Data files are never included.
    """
    files: Files = {}

    def add(name: str, path: Path) -> None:
        if files.setdefault(name, content := user_files.read(path)) != content:
            raise InputError(f"The scenario uses two different files called {name}. Rename one.")

    def moved(section: str, option: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if user_code.is_live(value) and section != "data":
            raise InputError(
                f"{section}.{option}: an object from Python cannot be sent to other processes. Put "
                'it in a file, and name it as "file.py:NAME".'
            )
        if user_code.is_reference(value):
            file = Path(value.rpartition(":")[0])
            for path in user_files.with_imports(file, file.parent, set()):
                add(path.relative_to(file.parent).as_posix(), path)
            return value.removeprefix(f"{file.parent}").lstrip("/")
        if not Path(value).is_absolute():
            return value
        if section != "data" and not code_only and Path(value).is_file():
            add(Path(value).name, Path(value))
        return Path(value).name if section != "data" or option != "path" else "data"

    return {
        name: {o: moved(name, o, v) for o, v in table.items()} if isinstance(table, dict) else table
        for name, table in document.items()
    }, files


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
