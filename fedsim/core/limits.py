"""Checks that refuse a job before it runs out of memory or disk space."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from fedsim.core.errors import InputError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    sizes = [int(psutil.virtual_memory().total)]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def require_memory(needed: float, what: str, remedy: str) -> None:
    if needed > (there := memory()):
        raise InputError(
            f"{what} would need about {_size(needed)} of memory, and this machine has "
            f"{_size(there)}. {remedy}"
        )


def require_disk(needed: float, folder: Path, what: str, remedy: str) -> None:
    if needed > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise InputError(
            f"{what} would need about {_size(needed)} in {folder}, which has {_size(free)} free. "
            f"{remedy}"
        )


@contextmanager
def within_memory(what: str, remedy: str) -> Iterator[None]:
    """Report a failed allocation, which no estimate foresaw, as an `InputError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (is_out_of_memory(error) or "overflow" in str(error)):
            raise
        raise InputError(f"{what} does not fit in this machine's memory. {remedy}") from error


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether it is a failed allocation, or was raised from one."""
    if error is None:
        return False
    is_pytorchs = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("allocate memory", "out of memory", "bad_alloc")
    )
    return is_pytorchs or isinstance(error, MemoryError) or is_out_of_memory(error.__cause__)


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
