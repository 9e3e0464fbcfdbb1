"""Writing a file so that a crash leaves the old content or the new, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fedsim.core.errors import InputError
from fedsim.core.storage.disk_space import NO_ROOM
from fedsim.core.systems import is_windows

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_file(path: Path, backup: Path | None = None) -> Iterator[BinaryIO]:
    """Write `path` atomically. With `backup`, the old file moves there afterwards."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if backup is not None and path.exists():
            path.replace(backup)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `path`. That must be empty, if it exists."""
    partial = path.resolve().with_name(f".{path.resolve().name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        partial.mkdir(parents=True)
        yield partial
        if is_windows() and path.is_dir():  # where a folder cannot replace even an empty one
            path.rmdir()
        partial.replace(path)
    except OSError as error:
        remedy = "Make room on its disk" if error.errno in NO_ROOM else "Choose another folder"
        raise InputError(f"Cannot write {path}: {error.strerror}. {remedy}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_secret(path: Path, content: bytes) -> None:
    """Readable by its owner alone from the first byte on."""
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)
