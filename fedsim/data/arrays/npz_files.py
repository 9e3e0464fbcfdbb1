"""Finding and reading the arrays of an .npz file, and never a pickle."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from fedsim.core.errors import InputError, abridge
from fedsim.data.arrays.layout import Array
from fedsim.data.split_files import SPLIT_NAMES, DataFile

INPUTS = ("x", "inputs", "input", "images", "image", "imgs", "img", "features", "data")
TARGETS = ("y", "labels", "label", "targets", "target")
_SPLIT = f"({'|'.join(SPLIT_NAMES)})"
# A damaged header may claim any size, and an encrypted archive raises RuntimeError.
_DAMAGE = OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error


class NpzArrays:
    def __init__(self, archive: NpzFile, file: DataFile) -> None:
        self._archive, self.file = archive, file
        self.names, self.unused = archive.files, set(archive.files)
        members = archive.zip.infolist() if archive.zip else []
        self.unpacked_size = sum(member.file_size for member in members)

    def by_split(self, name: str) -> dict[str, str]:
        """The keys of the arrays of this name, with or without a split's before or after it."""
        word = re.escape(name)
        pattern = re.compile(rf"(?i){word}|{_SPLIT}[\W_]?{word}|{word}[\W_]?{_SPLIT}")
        keys: dict[str, str] = {}
        for key in self._archive.files:
            if match := pattern.fullmatch(key):
                named = SPLIT_NAMES.get((match[1] or match[2] or "").lower())
                if (other := keys.setdefault(named or self.file.split or "train", key)) != key:
                    raise InputError(
                        f"{self.file.path} has both '{other}' and '{key}'. Remove one."
                    )
        return keys

    def only(self, option: str, given: str | None, usual: tuple[str, ...]) -> dict[str, str]:
        found = [keys for name in ([given] if given else usual) if (keys := self.by_split(name))]
        if len(found) == 1:
            return found[0]
        if len(self._archive.files) == 1:
            self.read(self._archive.files[0])  # as a rule a pickled dict, which is the real cause
        problem = f"has no array '{given}'" if given else "does not show which array that is"
        raise InputError(
            f"{option}: {self.file.path} {problem}. Set it to one of: "
            f"{abridge(self._archive.files, 20)}."
        )

    def read(self, key: str) -> Array:
        self.unused.discard(key)
        try:
            return np.asarray(self._archive[key])
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise InputError(
                f"'{key}' in {self.file.path} holds Python objects, and opening those "
                "can run any code. Save plain arrays of one shape, as with numpy.savez(file, x=x, "
                "y=y), and names as dtype=str."
            ) from error

    def clients(self, key: str, count: int) -> list[Any]:
        """One value stands for all the samples."""
        values = self.read(key).ravel()
        if len(values) not in (1, count):
            raise InputError(
                f"partition.column: '{key}' in {self.file.path} has {len(values):,} values for "
                f"{count:,} samples. Give one for each."
            )
        names = np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values
        return list(np.broadcast_to(names, count).tolist())


@contextmanager
def opened(file: DataFile) -> Iterator[NpzArrays]:
    try:
        with file.path.open("rb") as stream, NpzFile(stream, allow_pickle=False) as archive:
            yield NpzArrays(archive, file)
    except _DAMAGE as error:
        raise InputError(
            f"{file.path} cannot be read as an .npz file ({error}). Write it with "
            "numpy.savez, or get a fresh copy."
        ) from error
