"""Error messages for a full or read-only disk."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedsim.core.errors import InputError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FORBIDDEN = (errno.EROFS, errno.EACCES)
UNWRITABLE = (*NO_ROOM, *FORBIDDEN)
_SCRATCH_REMEDY = "Make room there, or set TMPDIR to a folder that has some."


def cannot_write(place: Path, error: OSError) -> str:
    remedy = "Make room on its disk." if error.errno in NO_ROOM else "Make it a writable folder."
    return f"Cannot write to {place}: {error.strerror}. {remedy}"


def scratch_root() -> Path:
    """Where temporary files go."""
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError as error:  # it could not write a few bytes to any of its candidates
        raise InputError(
            f"Cannot write temporary files to {os.environ.get('TMPDIR', '/tmp')}: it is full or "
            f"read-only. {_SCRATCH_REMEDY}"
        ) from error


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Report a full disk as an `InputError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise InputError(cannot_write(place, error)) from error


@contextmanager
def writing_to_scratch(what: str = "temporary files") -> Iterator[Path]:
    """Yield the folder of temporary files, and report it being full as an `InputError`."""
    root = scratch_root()
    try:
        yield root
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise InputError(f"{root} has no room for {what}. {_SCRATCH_REMEDY}") from error


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with writing_to_scratch() as root:
        folder = tempfile.TemporaryDirectory(prefix="fedsim-", dir=root)
    with folder:
        yield Path(folder.name)
