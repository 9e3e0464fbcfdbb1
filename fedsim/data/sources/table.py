"""CSV tables: numeric and categorical features, and one target column."""

import logging
import re
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.core.errors import InputError, abridge
from fedsim.core.limits import require_memory
from fedsim.data import columns
from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, Encoding, RawData, Wanted
from fedsim.data.spec import DataSpec
from fedsim.data.tables.notation import is_number
from fedsim.data.tables.numbers import DecimalMark, Numbers
from fedsim.data.tables.reading import Table, read_table

logger = logging.getLogger(__name__)

_FEW_VALUES = 20
_MANY_CATEGORIES = 1000
_BYTES_PER_INDICATOR = 8  # in float64, or in float32 with room for the rest of the run
_RESAVED_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?")


def features_as(table: Table, numbers: Numbers, spec: DataSpec) -> NDArray[np.float64]:
    """The specification's features, found by name, as `DataSpec.expand` takes them."""
    numeric = [table.find(n) for n in spec.features[: len(spec.features) - spec.indicators]]
    codes = [
        columns.known_categories_of(table, table.find(name), levels)
        for name, levels in spec.categories.items()
        if levels
    ]
    return numbers.matrix(numeric, appended=codes)


class CsvTable(DataSource):
    """A CSV file with a header row. Text columns become one indicator for each category."""

    path: Path
    """The file."""
    target: str | list[str] | None = None
    """The column to predict, or for regression several. Left out: the last one."""
    task: Literal["classification", "regression", "density"] | None = None
    """Left out: classification if the target is text or a few whole numbers. With "density" there
    is no target."""
    ignore: list[str] = []
    """Columns that are not features, such as identifiers."""
    categorical: list[str] = []
    """Columns to treat as categories although they hold numbers or many values."""
    decimal: DecimalMark | None = None
    """The decimal mark. Left out: detected, and asked for if the file leaves it open."""
    encoding: Encoding | None = None
    """The file's encoding, such as "cp1251". Left out: UTF-8, UTF-16 or Windows-1252, detected."""

    def load(self, wanted: Wanted) -> RawData:
        table = read_table(self.path, self.encoding, "data.encoding")
        if wanted.spec is not None:
            return self._read_as(table, wanted.spec)
        if not (self.target or self.ignore or self.categorical or wanted.column):
            table.require_header()
        ignored = {table.find(name, "data.ignore") for name in self.ignore}
        client_column = (
            None if wanted.column is None else table.find(wanted.column, "partition.column")
        )
        usable = [name for name in table.columns if name not in {*ignored, client_column}]
        names = self._target_names(table, usable)
        if not (features := [name for name in usable if name not in names]):
            raise InputError(
                f"{self.path} needs a feature and a target, and has {len(usable)} column to use. "
                "Separate its columns with commas, semicolons or tabs."
            )
        self._warn_of_doubtful_columns(table, features, names)
        for name in names:
            columns.drop_rows_without(table, name)
        numbers = Numbers(table, self.decimal, 'Set data.decimal = "." or ",".')
        inputs, numeric, categories = self._features(table, numbers, features)
        targets, classes = self._targets(table, numbers, names)
        if classes and not wanted.least_classes <= len(classes) <= max(
            _FEW_VALUES, len(targets) / 2
        ):
            raise InputError(
                f"data.target: column '{names[0]}' of {self.path} has {len(classes):,} different "
                f"values in {len(targets):,} rows ({abridge(classes, 3)}), which are no classes to "
                'learn. Name another column, or set data.task = "regression".'
            )
        indicators = [f"{name}={level}" for name, levels in categories.items() for level in levels]
        spec = DataSpec(
            kind="table",
            input_shape=(len(numeric) + len(indicators),),
            classes=classes,
            targets=names,
            features=(*numeric, *indicators),
            categories=categories,
        )
        groups = None if client_column is None else columns.client_numbers(table, client_column)
        return RawData(spec, Samples(torch.from_numpy(inputs), targets), groups=groups)

    def _read_as(self, table: Table, spec: DataSpec) -> RawData:
        """The specification's columns, by name. The table may have others too."""
        names = tuple(table.find(name) for name in spec.targets)
        for name in names:
            columns.drop_rows_without(table, name)
        numbers = Numbers(table, self.decimal, 'Set data.decimal = "." or ",".')
        inputs = features_as(table, numbers, spec)
        reader = self.model_copy(
            update={"task": "classification" if spec.classes else "regression"}
        )
        targets, classes = reader._targets(table, numbers, names, spec.classes)
        samples = Samples(torch.from_numpy(inputs), targets)
        return RawData(spec.model_copy(update={"classes": classes}), samples)

    def _target_names(self, table: Table, usable: list[str]) -> tuple[str, ...]:
        given = [self.target] if isinstance(self.target, str) else self.target or []
        if self.task == "density" and given:
            raise InputError('data.target: with task = "density" there is none. Leave it out.')
        if self.task == "classification" and len(given) > 1:
            raise InputError("data.target: classification takes one column. Name one.")
        if not given and self.task != "density":
            return tuple(usable[-1:])
        return tuple(table.find(name, "data.target") for name in given)

    def _warn_of_doubtful_columns(
        self, table: Table, features: list[str], targets: tuple[str, ...]
    ) -> None:
        for name in (*features, *targets):
            role = "the target" if name in targets else "a feature"
            if name in table.unnamed or _RESAVED_INDEX.fullmatch(name):
                logger.warning(
                    "%s: '%s' has no name of its own, and is %s. If it is an index, list it in "
                    "data.ignore.",
                    self.path,
                    name,
                    role,
                )
        if (client := table.match("client")) in features:
            logger.warning(
                "%s: '%s' is a feature. To make it decide the clients, set partition.kind = "
                '"column".',
                self.path,
                client,
            )
        listed = [table.find(name, "data.categorical") for name in self.categorical]
        if unused := [f"'{name}'" for name in listed if name not in features]:
            logger.warning("data.categorical has no effect on %s: not a feature.", abridge(unused))

    def _features(
        self, table: Table, numbers: Numbers, names: list[str]
    ) -> tuple[NDArray[np.float64], list[str], dict[str, tuple[str, ...]]]:
        """The inputs as `DataSpec.expand` takes them, the numeric columns, and the categories."""
        forced = {table.find(name, "data.categorical") for name in self.categorical}
        numeric, codes = [], []
        categories: dict[str, tuple[str, ...]] = {}
        for name in names:
            if name not in forced and table.columns[name].are_mostly_numbers():
                numeric.append(name)
                continue
            found, categories[name] = columns.categories_of(table, name)
            self._check_categories(name, categories, len(found), name in forced)
            codes += [found] if categories[name] else []
        if not numeric and not codes:
            raise InputError(f"{self.path}: every feature column is empty. Fill one in.")
        remedy = "Correct it, or list the column in data.categorical or data.ignore."
        inputs = numbers.matrix(numeric, remedy, appended=codes)
        if gaps := [numeric[column] for column in np.flatnonzero(np.isnan(inputs).any(axis=0))]:
            logger.warning(
                "%s: empty cells in %s take the column's mean.", self.path, abridge(gaps)
            )
        return inputs, numeric, categories

    def _check_categories(
        self, name: str, categories: dict[str, tuple[str, ...]], rows: int, is_forced: bool
    ) -> None:
        levels = categories[name]
        if not is_forced and len(levels) > max(_FEW_VALUES, rows / 2):
            raise InputError(
                f"{self.path}: column '{name}' holds {len(levels):,} different texts "
                f"({abridge(levels, 3)}), like names or dates. List it in data.ignore, or in "
                "data.categorical to keep it."
            )
        require_memory(
            _BYTES_PER_INDICATOR * rows * sum(map(len, categories.values())),
            f"{self.path}: an indicator for each of the {len(levels):,} values of '{name}'",
            "List it in data.ignore.",
        )
        if not is_forced and len(levels) > _MANY_CATEGORIES:
            logger.warning(
                "%s: column '%s' has %s categories, and each becomes an input. List it in "
                "data.ignore to drop it, or in data.categorical if that is meant.",
                self.path,
                name,
                f"{len(levels):,}",
            )

    def _targets(
        self, table: Table, numbers: Numbers, names: tuple[str, ...], known: tuple[str, ...] = ()
    ) -> tuple[torch.Tensor, tuple[str, ...]]:
        remedy = 'Correct it, or set data.task = "classification".'
        if self.task == "regression" or len(names) != 1:
            return torch.from_numpy(numbers.matrix(names, remedy)), ()
        (target,), values = names, None
        cells = table.columns[target]
        if cells.are_mostly_numbers() and (
            self.task is None or all(map(is_number, cells.distinct()[1]))
        ):
            values = numbers.column(target, remedy)
            whole = bool((values == np.rint(values)).all())
            if self.task is None and not (whole and len(np.unique(values)) <= _FEW_VALUES):
                return torch.tensor(values)[:, None], ()
        labels, classes = columns.classes_of(table, target, values, known)
        return torch.from_numpy(labels), classes
