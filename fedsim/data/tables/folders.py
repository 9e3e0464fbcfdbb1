"""The tables that a path stands for: a file, a training and a test file, or each client's."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsim.core.errors import InputError, abridge
from fedsim.data.split_files import data_files, files_in
from fedsim.data.tables.reading import PARQUET, WORKBOOKS, Table

logger = logging.getLogger(__name__)

_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".tsv.gz", *PARQUET, *WORKBOOKS)


class TableFiles(NamedTuple):
    train: list[Path]
    test: list[Path]
    clients: dict[Path, str]
    """Each file's client, or nothing if the files do not stand for clients."""

    @classmethod
    def at(cls, path: Path) -> "TableFiles":
        if not path.is_dir():
            return cls([path], [], {})
        homes: dict[tuple[str, str], Path] = {}
        for file in data_files(path, _SUFFIXES):
            if (
                home := homes.setdefault((file.split or "train", file.client), file.path)
            ) != file.path:
                raise InputError(
                    f"data.path: {path} holds two tables called alike, {home.name} and "
                    f"{file.path.name}. Remove one."
                )
        train, test, unused = (
            [file for (own, _), file in homes.items() if own == split]
            for split in ("train", "test", "validation")
        )
        if not train:
            raise InputError(f"data.path: {path} holds no training table. Name the table itself.")
        if unused:
            logger.warning("%s: not using %s.", path, abridge(file.name for file in unused))
        clients = {file: client for (_, client), file in homes.items()}
        return cls(train, test, clients if all(clients[file] for file in train) else {})


def tables_in(folder: Path) -> list[Path]:
    """Those in the folder itself, or if it has none, in folders such as train/ and test/."""
    return files_in(folder, _SUFFIXES, "*") or files_in(folder, _SUFFIXES, "*/*")


def joined(tables: list[Table], names: list[str], path: Path) -> Table:
    """These columns of all the tables, one's rows after another's. Nothing is copied."""
    if len(tables) == 1:
        (table,) = tables
        return replace(table, columns={name: table.columns[table.find(name)] for name in names})
    parts = {name: [table.columns[table.find(name)] for table in tables] for name in names}
    columns = {name: first.followed_by(others) for name, (first, *others) in parts.items()}
    lines = np.concatenate([table.lines for table in tables])
    return replace(tables[0], path=path, columns=columns, lines=lines)
