"""A worksheet's cells as records, with openpyxl."""

import warnings
import zipfile
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pyarrow as pa

from fedsim.core.errors import InputError, abridge, blame_input, suggest
from fedsim.core.limits import require_memory
from fedsim.core.storage.text_files import fold
from fedsim.data.tables.cells import Cells
from fedsim.data.tables.records import Records

_MEMORY_PER_BYTE = 4  # of the unpacked XML
_MEMORY_PER_CELL = 32


def read_worksheet(path: Path, sheet: str | None, key: str | None, keeps_spaces: bool) -> Records:
    """Formulas give the values that were saved with them. `key` is the option that sets `sheet`."""
    with (
        blame_input(f"Cannot read {path} as a workbook", "Check the path, or save it again."),
        warnings.catch_warnings(action="ignore"),  # of styles and extensions that it passes over
        path.open("rb") as file,
    ):
        unpacked = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
        require_memory(_MEMORY_PER_BYTE * unpacked, str(path), "Save it as CSV or Parquet.")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        rows = dict(_filled_rows(_chosen(book.worksheets, sheet, key, path)))
    needed = _MEMORY_PER_CELL * len(rows) * max(map(len, rows.values()), default=0)
    require_memory(needed, str(path), "Delete the cells that lie far outside the table.")
    columns, with_points = [], set()
    for position, values in enumerate(zip_longest(*rows.values())):
        cells = pa.chunked_array([list(map(_written, values))], pa.string())
        columns.append(Cells(cells) if keeps_spaces else Cells.stripped(cells))
        if any(isinstance(value, float) and not value.is_integer() for value in values):
            with_points.add(position)
    return Records("", columns, np.array(list(rows), np.int64), [], [], frozenset(with_points))


def _chosen(sheets: list[Any], name: str | None, key: str | None, path: Path) -> Any:
    titles = [sheet.title for sheet in sheets]
    if name is not None:
        for sheet in sheets:
            if fold(sheet.title) == fold(name):
                return sheet
        raise InputError(f"{key}: {path} has no sheet '{name}'. {suggest(name, titles)}")
    filled = [s for s in sheets if s.sheet_state == "visible" and next(_filled_rows(s), None)]
    if len(filled) > 1:
        remedy = f"Name one with {key}." if key else "Save the right one alone."
        names = abridge((f"'{sheet.title}'" for sheet in filled), 10)
        raise InputError(f"{path} has the sheets {names}. {remedy}")
    return (filled or sheets)[0]


def _filled_rows(sheet: Any) -> Any:
    """Each row's number and its values, up to the last that is not empty."""
    sheet.reset_dimensions()  # some programs state wrong ones
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        if filled := [place for place, value in enumerate(values) if _is_filled(value)]:
            yield number, values[: filled[-1] + 1]


def _is_filled(value: object) -> bool:
    return value is not None and (not isinstance(value, str) or bool(value.strip()))


def _written(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "" if value is None else str(value)
