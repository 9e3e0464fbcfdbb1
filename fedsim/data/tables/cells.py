"""A column's cells in Arrow's memory, and the operations that take all of them at once."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.core.randomness import Integers
from fedsim.data.tables.notation import MISSING, DecimalMark, are_mostly_numbers

Mask = NDArray[np.bool_]

_SNIFFED_CELLS = 1000
_COMMONLY_MISSING = sorted({*MISSING, *map(str.upper, MISSING), "NaN", "None"})
_PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


@dataclass(frozen=True)
class Cells:
    array: pa.ChunkedArray

    @classmethod
    def stripped(cls, array: pa.ChunkedArray) -> Self:
        # As signed bytes, those of other alphabets are negative, and so are the spaces among them.
        spaced = any(data.view(np.int8).min(initial=127) <= 32 for data in _bytes_of(array))
        return cls(pc.utf8_trim_whitespace(array) if spaced else array)

    @classmethod
    def blank(cls, count: int) -> Self:
        return cls(pa.chunked_array([pa.repeat("", count)]))

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row: int) -> str:
        return str(self.array[int(row)].as_py())

    def __iter__(self) -> Iterator[str]:
        for chunk in self.array.chunks:
            yield from chunk.to_pylist()

    def without_spaces(self) -> "Cells":
        return Cells.stripped(self.array)

    def without_first_character(self) -> "Cells":
        return Cells(pc.utf8_slice_codeunits(self.array, 1))

    def slice(self, start: int, length: int | None = None) -> "Cells":
        return Cells(self.array.slice(start, length))

    def where(self, kept: Mask) -> "Cells":
        return Cells(self.array.filter(kept))

    def take(self, rows: Integers) -> "Cells":
        return Cells(self.array.take(rows))

    def extended(self, cells: Sequence[str]) -> "Cells":
        return Cells(pa.chunked_array([*self.array.chunks, pa.array(cells, pa.string())]))

    def followed_by(self, others: Sequence["Cells"]) -> "Cells":
        chunks = [chunk for cells in (self, *others) for chunk in cells.array.chunks]
        return Cells(pa.chunked_array(chunks, pa.string()))

    def distinct(self) -> tuple[Integers, list[str]]:
        """Each cell's place among the different ones, and those, in the order of appearance."""
        different = pc.unique(self.array)
        places = pc.index_in(self.array, different).to_numpy().astype(np.int64)
        return places, different.to_pylist()

    def are_all_different(self) -> bool:
        return len(pc.unique(self.array)) == len(self)

    def among(self, cells: Collection[str]) -> Mask:
        return _mask(pc.is_in(self.array, pa.array(list(cells), pa.string())))

    def starting_with(self, prefix: str) -> Mask:
        return _mask(pc.starts_with(self.array, prefix))

    def matching(self, pattern: str) -> Mask:
        return _mask(pc.match_substring_regex(self.array, pattern))

    def holds(self, character: str) -> bool:
        """Whether any cell holds this ASCII character."""
        return any((data == ord(character)).any() for data in _bytes_of(self.array))

    def characters(self) -> int:
        return int(pc.sum(pc.utf8_length(self.array)).as_py() or 0)

    def are_mostly_numbers(self) -> bool:
        """Whether most of the first cells that are not missing are numbers."""
        first = self.slice(0, _SNIFFED_CELLS)
        with suppress(pa.ArrowInvalid):
            if len(first) and np.isfinite(first.array.cast(pa.float64()).to_numpy()).all():
                return True
        if first.missing().all():
            first = self.where(~self.missing()).slice(0, _SNIFFED_CELLS)
        return are_mostly_numbers(first)

    def plain_numbers(self, mark: DecimalMark | None) -> tuple[NDArray[np.float64], Mask]:
        """The finite numbers written as a program would, and which cells are left to be read.

        With no `mark` a cell that has either is left. Missing cells are NaN.
        """
        array = self.array
        if mark != "." and self.holds("."):
            array = pc.if_else(pc.match_substring(array, "."), None, array)
        if mark == ",":
            array = pc.replace_substring(array, ",", ".")
        missing = np.zeros(len(self), np.bool_)
        if (values := _floats(array)) is None:
            missing = self.among(_COMMONLY_MISSING)
            if (values := _floats(pc.if_else(missing, None, array))) is None:
                plain = pc.match_substring_regex(array, _PLAIN_NUMBER)
                values = pc.if_else(plain, array, None).cast(pa.float64()).to_numpy()
        return values, ~(np.isfinite(values) | missing)

    def missing(self) -> Mask:
        return Cells(pc.ascii_lower(self.array)).among(MISSING)


def _floats(array: pa.ChunkedArray) -> NDArray[np.float64] | None:
    try:
        return np.asarray(array.cast(pa.float64()).to_numpy())
    except pa.ArrowInvalid:
        return None


def _mask(array: pa.ChunkedArray) -> Mask:
    return np.array(array.to_numpy(), np.bool_)


def _bytes_of(array: pa.ChunkedArray) -> Iterator[NDArray[np.uint8]]:
    """The cells' bytes, straight from Arrow's buffers of offsets and of data."""
    for chunk in array.chunks:
        _, offsets, data = chunk.buffers()
        if data:
            ends = np.frombuffer(offsets, np.int32)[chunk.offset :]
            yield np.frombuffer(data, np.uint8)[ends[0] : ends[len(chunk)]]
