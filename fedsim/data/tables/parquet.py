"""A Parquet file's columns as cells, so that they mean what they would mean in a CSV file."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from fedsim.core.errors import InputError, blame_input
from fedsim.core.limits import require_memory
from fedsim.data.tables.cells import Cells

_MEMORY_PER_CELL = 32  # its value, its text, and the number again
_PANDAS_INDEX = "__index_level_"


def read_parquet(path: Path, keeps_spaces: bool) -> tuple[dict[str, Cells], set[str]]:
    """The columns, and the names of those that were stored as numbers with fractions."""
    with blame_input(f"Cannot read {path} as Parquet", "Check the path, or save it again."):
        file = pyarrow.parquet.ParquetFile(path)
        count = file.metadata.num_rows * file.metadata.num_columns
        require_memory(_MEMORY_PER_CELL * count, str(path), "Use a part of it.")
        stored = file.read()
    columns, with_points = {}, set()
    for field, values in zip(stored.schema, stored.columns, strict=True):
        if (name := field.name.strip()) in columns:
            raise InputError(f"{path} has two columns called '{name}'. Rename or remove one.")
        if not name.startswith(_PANDAS_INDEX):
            cells = _written(values).fill_null("")
            columns[name] = Cells(cells) if keeps_spaces else Cells.stripped(cells)
        if pa.types.is_floating(field.type) or pa.types.is_decimal(field.type):
            with_points.add(name)
    return columns, with_points


def _written(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow writes the shortest text that gives the same number back."""
    try:
        return values.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, records and bytes
        texts = [None if value is None else str(value) for value in values.to_pylist()]
        return pa.chunked_array([texts], pa.string())
