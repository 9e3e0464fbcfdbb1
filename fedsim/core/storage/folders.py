"""Output folders of any kind: finding a free one, locking it, and reading it back."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from fedsim.core.errors import InputError, explain
from fedsim.core.limits import nearest_existing
from fedsim.core.storage.atomic import PARTIAL_SUFFIX
from fedsim.core.storage.disk_space import cannot_write

LOCK = ".lock"


def unused_path(stem: Path | str, suffix: str = "") -> Path:
    """The first of stem, stem-2, stem-3 and so on that does not exist."""
    paths = (Path(f"{stem}{f'-{n}' * (n > 1)}{suffix}") for n in count(1))
    return next(path for path in paths if not path.exists())


def dated_folder(name: str) -> Path:
    """A new path under runs/."""
    return unused_path(f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")


def require_empty(folder: Path, leftovers: Collection[Path] = ()) -> None:
    """A killed writer's lock does not count, nor do its partial files and `leftovers`."""
    entries, lock = set(folder.iterdir() if folder.is_dir() else ()), folder / LOCK
    if lock in entries:
        entries -= {lock, *leftovers, *folder.glob(f".*{PARTIAL_SUFFIX}")}
    if entries or (folder.exists() and not folder.is_dir()):
        raise InputError(
            f"{folder} exists and is not an empty folder, and nothing is overwritten. "
            "Choose another --out."
        )
    place = nearest_existing(folder)
    if not (place.is_dir() and os.access(place, os.W_OK | os.X_OK)):
        raise InputError(f"{folder}: {place} is not a writable folder. Choose another --out.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system releases the lock if the process is killed."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(
            f"Another fedsim is running in {folder}. Wait for it, or stop it."
        ) from error
    except OSError as error:
        raise InputError(cannot_write(folder, error)) from error
    try:
        for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        yield
    finally:
        lock.release()


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Report files that parse, but lack a key or hold a wrong type, as an `InputError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"{folder} holds files that are not as fedsim wrote them ({explain(error)}). "
            "Restore them from a copy."
        ) from error
