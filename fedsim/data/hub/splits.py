"""A data set's splits, from the hub or from local files."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.core.extras import import_extra
from fedsim.core.storage.text_files import fold
from fedsim.data.tables.notation import is_missing, is_number
from fedsim.data.tables.numbers import Numbers
from fedsim.data.tables.reading import Table, read_table

logger = logging.getLogger(__name__)

SPLITS = {"train": ("train",), "test": ("test",), "validation": ("validation", "valid", "val")}

Splits = dict[str, Any]
"""A `datasets.Dataset` for "train", and for those of the other `SPLITS` that exist."""


def open_splits(
    name: str, path: Path | None, subset: str | None, verbatim: Collection[str], keeps_spaces: bool
) -> Splits:
    """The columns in `verbatim` are never taken for numbers, which would make 01 and 1 the same."""
    if path is not None and not path.exists():
        raise InputError(f"data.path: there is no {path}. Check the path.")
    is_saved = path and any((path / file).exists() for file in ("dataset_dict.json", "state.json"))
    if subset and path and (is_saved or path.is_file()):
        raise InputError(f"data.subset: {path} holds a single data set. Leave data.subset out.")
    remedy = "Check the files." if path else "Check the name and your connection, or set data.path."
    with _datasets() as library, blame_input(f"data.name: cannot load {path or name}", remedy):
        if is_saved:
            found = library.load_from_disk(str(path))
        elif path is not None and path.is_file():
            found = _of_file(library, path, verbatim, keeps_spaces)
        else:
            found = _of_repository(library, str(path or name), subset, verbatim)
    found = dict(found) if isinstance(found, dict) else {"train": found}
    chosen = {s: next((n for n in names if n in found), None) for s, names in SPLITS.items()}
    if chosen["train"] is None:
        raise InputError(f"data.name: it has the splits {abridge(found)}, and needs 'train'.")
    if unused := [split for split in found if split not in chosen.values()]:
        logger.warning("data.name: not using the split %s.", abridge(map(repr, unused)))
    return {split: found[own].with_format(None) for split, own in chosen.items() if own}


def _of_file(library: Any, path: Path, verbatim: Collection[str], keeps_spaces: bool) -> Any:
    """A CSV file is read as fedsim reads any table, whatever its delimiter and encoding."""
    kinds, suffix = library.packaged_modules._EXTENSION_TO_MODULE, path.suffix.lower()
    suffix = Path(path.stem).suffix.lower() if suffix == ".gz" else suffix
    if suffix not in kinds:
        raise InputError(f"data.path: {path} is no Parquet, CSV or JSON file. Save it as one.")
    if kinds[suffix][0] != "csv":
        return library.load_dataset(kinds[suffix][0], data_files=str(path))
    table = read_table(path, keeps_spaces=keeps_spaces)
    numbers = Numbers(table, None, "Write its numbers with a decimal point and no other marks.")
    columns = {
        name: cells.array if name in verbatim else _typed(table, name, numbers)
        for name, cells in table.columns.items()
    }
    return library.Dataset.from_dict(columns)


def _typed(table: Table, name: str, numbers: Numbers) -> Any:
    """Integers; floats, with NaN for an empty cell; or else the texts."""
    cells = table.columns[name]
    with suppress(ValueError):
        return cells.array.cast("int64")
    if cells.are_mostly_numbers() and all(
        is_number(cell) or (is_missing(cell) and fold(cell) != "none")
        for cell in cells.distinct()[1]
    ):
        return numbers.column(name)
    return cells.array


def _of_repository(library: Any, name: str, subset: str | None, verbatim: Collection[str]) -> Any:
    builder, options = library.load_dataset_builder(name, subset), dict[str, Any]()
    if builder.name == "csv":  # pandas would take the class "None" for an empty cell
        options = {"keep_default_na": False, "na_values": [""]}
        if builder.info.features is None:
            options["converters"] = dict.fromkeys(verbatim, str)
    return library.load_dataset(name, subset, **options)


@contextmanager
def _datasets() -> Iterator[Any]:
    """The library, which would otherwise report each load to its makers."""
    library = import_extra("datasets", "data.name")
    counts = library.config.HF_UPDATE_DOWNLOAD_COUNTS
    library.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield library
    finally:
        library.config.HF_UPDATE_DOWNLOAD_COUNTS = counts
