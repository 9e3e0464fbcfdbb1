"""What the sources that read tables have in common: their files, clients and notation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim.core.randomness import Integers
from fedsim.data import columns
from fedsim.data.labels import Groups, find_labels, numbered_clients
from fedsim.data.source import DataSource, Encoding, Wanted
from fedsim.data.spec import DataSpec
from fedsim.data.tables.folders import TableFiles, joined
from fedsim.data.tables.notation import DecimalMark
from fedsim.data.tables.numbers import Numbers
from fedsim.data.tables.reading import PARQUET, WORKBOOKS, Table, read_table

logger = logging.getLogger(__name__)


class TableSource(DataSource):
    path: Path
    """A CSV, Parquet or xlsx file. Or a folder: with a file called train and one called test, or
    with a file for each client."""
    sheet: str | None = None
    """The worksheet of an xlsx file. Left out: the only one that is not empty."""
    decimal: DecimalMark | None = None
    """The decimal mark. Left out: detected, and asked for if the file leaves it open."""
    encoding: Encoding | None = None
    """The file's encoding, such as "cp1251". Left out: UTF-8, UTF-16 or Windows-1252, detected."""

    def read(self, wanted: Wanted, keeps_spaces: bool = False) -> "Tables":
        files = TableFiles.at(self.path)
        if self.sheet and not any(file.suffix.lower() in WORKBOOKS for file in files.train):
            logger.warning("data.sheet has no effect: %s is no workbook.", self.path)
        if self.encoding and all(f.suffix.lower() in PARQUET + WORKBOOKS for f in files.train):
            logger.warning("data.encoding has no effect: %s is no text file.", self.path)
        train, test = (
            [self._read_file(file, keeps_spaces, wanted.spec) for file in split]
            for split in (files.train, files.test)
        )
        client_column, file_clients = None, {}
        if wanted.column is None:
            if len(train) > 1 and wanted.spec is None:
                logger.warning(
                    "%s: pooling its %s files. To make each a client, set partition.kind = "
                    '"column".',
                    self.path,
                    f"{len(train):,}",
                )
        elif (client_column := train[0].match(wanted.column)) is None:
            file_clients = files.clients if wanted.column == "client" else {}
            if not (file_clients or wanted.is_one_site):
                train[0].find(wanted.column, "partition.column")
        return Tables(self, wanted, train, test, client_column, file_clients)

    def _read_file(self, file: Path, keeps_spaces: bool, spec: DataSpec | None) -> Table:
        return read_table(
            file,
            self.encoding,
            "data.encoding",
            keeps_spaces,
            sheet=self.sheet,
            sheet_key="data.sheet",
            names=_known_columns(spec),
        )


def _known_columns(spec: DataSpec | None) -> tuple[str, ...]:
    if spec is None or not spec.targets:
        return ()
    return *filter(None, [spec.text_column]), *spec.feature_columns, *spec.targets


@dataclass(frozen=True)
class Tables:
    """A source's files. Each has its own notation, and all have the same columns."""

    source: TableSource
    wanted: Wanted
    train: list[Table]
    test: list[Table]
    client_column: str | None
    file_clients: dict[Path, str]
    """Each file's client, where the files decide the clients."""

    @property
    def every(self) -> list[Table]:
        return self.train + self.test

    @property
    def sizes(self) -> list[int]:
        return [len(table.lines) for table in self.every]

    @property
    def training_rows(self) -> int:
        return sum(len(table.lines) for table in self.train)

    def names(self) -> list[str]:
        """The columns of any training file, as the first that has one spells it."""
        first, *others = self.train
        more = {name: None for table in others for name in table.columns if not first.match(name)}
        return [*more, *first.columns]  # so that the first file's last column stays the last

    def find(self, name: str, key: str | None = None) -> str:
        having = (table for table in self.train if table.match(name))
        return next(having, self.train[0]).find(name, key)

    def drop_rows_without(self, targets: Sequence[str], are_characters: bool = False) -> None:
        """A test file that lacks the targets, as a competition's does, is left out whole."""
        while self.test and targets and not any(map(self.test[-1].match, targets)):
            logger.warning("Not using %s, which has no '%s'.", self.test.pop().path, targets[0])
        for table in self.every:
            for name in targets:
                columns.drop_rows_without(table, table.find(name, "data.target"), are_characters)

    def joined(self, names: Sequence[str]) -> Table:
        """The training rows, and then the test rows."""
        return joined(self.every, list(names), self.source.path)

    def clients(self) -> Groups | None:
        if self.file_clients:
            each = numbered_clients([self.file_clients[table.path] for table in self.train])
            return Groups(each.numbers.repeat(self.sizes[: len(self.train)]), each.names)
        if (column := self.client_column) is None:
            return None
        for table in self.train:
            columns.require_clients(table, table.find(column, "partition.column"))
        return columns.client_numbers(joined(self.train, [column], self.source.path), column)

    def held_owners(self, groups: Groups | None) -> dict[str, Integers]:
        """For `RawData`: each test row's client among `groups`, by its file or by its column."""
        if groups is None or not self.test:
            return {}
        owners = []
        for table in self.test:
            if self.client_column and (column := table.match(self.client_column)):
                codes, spellings = table.columns[column].distinct()
                owners.append(find_labels(spellings, groups.names, str(table.path))[codes])
            else:
                owners.append(
                    groups.find([self.file_clients.get(table.path)]).repeat(len(table.lines))
                )
        return {"test": np.concatenate(owners)}

    def numbers(
        self, names: Sequence[str], remedy: str, appended: Sequence[Integers] = ()
    ) -> NDArray[np.float64]:
        """These columns side by side, followed by the `appended` ones."""
        values = np.empty((sum(self.sizes), len(names) + len(appended)))
        bounds = pairwise(accumulate(self.sizes, initial=0))
        for (table, numbers), rows in zip(self._readers, starmap(slice, bounds), strict=True):
            own = [table.find(name) for name in names]
            numbers.fill(values[rows], own, remedy, [codes[rows] for codes in appended])
        return values

    def decimal_marks(self, names: Sequence[str]) -> dict[str, DecimalMark]:
        """Those on which all files agree. A private run tells nothing that a cell showed."""
        if self.wanted.is_private and self.source.decimal is None:
            return {}
        each = self._readers
        marks = {name: {own.mark_of(table.find(name)) for table, own in each} for name in names}
        return {name: mark for name, (mark, *others) in marks.items() if mark and not others}

    @cached_property
    def _readers(self) -> list[tuple[Table, Numbers]]:
        fitted = {} if self.wanted.spec is None else self.wanted.spec.decimal_marks
        mark, how = self.source.decimal, 'Set data.decimal = "." or ",".'
        return [(table, Numbers(table, mark, how, fitted)) for table in self.every]
