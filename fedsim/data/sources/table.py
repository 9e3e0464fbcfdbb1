"""CSV tables: numeric and categorical features, and one target column."""

import logging
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.data.labels import find_labels, number_labels
from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec
from fedsim.errors import InputError, abridge
from fedsim.limits import require_memory
from fedsim.randomness import Integers
from fedsim.storage.text_files import fold
from fedsim.tables.numbers import DecimalMark, Numbers, is_missing, is_number
from fedsim.tables.reading import Table, read_table

logger = logging.getLogger(__name__)

_FEW_VALUES = 20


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

    def load(self, wanted: Wanted) -> RawData:
        table = read_table(self.path)
        if wanted.spec is not None:
            return self._read_as(table, wanted.spec)
        if all(map(is_number, table.columns)) and self.target is None:
            raise InputError(f"{self.path} starts with numbers. Add a row of column names.")
        ignored = {table.find(name, "data.ignore") for name in self.ignore}
        client_column = (
            None if wanted.column is None else table.find(wanted.column, "partition.column")
        )
        usable = [name for name in table.columns if name not in {*ignored, client_column}]
        names = self._target_names(table, usable)
        if not set(usable) - set(names):
            raise InputError(
                f"{self.path} needs a feature and a target, and has {len(usable)} column to use. "
                "Separate its columns with commas, semicolons or tabs."
            )
        for name in names:
            table = with_targets(table, name)
        numbers = Numbers(table, self.decimal, 'Set data.decimal = "." or ",".')
        inputs, features, categories = self._features(
            table, numbers, [name for name in usable if name not in names]
        )
        targets, classes = self._targets(table, numbers, names)
        if classes and not 2 <= len(classes) <= max(_FEW_VALUES, len(targets) / 2):
            raise InputError(
                f"data.target: column '{names[0]}' of {self.path} has {len(classes):,} different "
                f"values in {len(targets):,} rows ({abridge(classes, 3)}), which are no classes to "
                'learn. Name another column, or set data.task = "regression".'
            )
        spec = DataSpec(
            kind="table",
            input_shape=(len(features),),
            classes=classes,
            targets=names,
            features=features,
            categories=categories,
        )
        groups = None if client_column is None else client_numbers(table, client_column)
        return RawData(spec, Samples(torch.from_numpy(inputs), targets), groups=groups)

    def _read_as(self, table: Table, spec: DataSpec) -> RawData:
        """The specification's columns, by name. The table may have others too."""
        names = tuple(table.find(name) for name in spec.targets)
        for name in names:
            table = with_targets(table, name)
        numbers = Numbers(table, self.decimal, 'Set data.decimal = "." or ",".')
        numeric = len(spec.features) - sum(map(len, spec.categories.values()))
        columns = [numbers.column(table.find(name)) for name in spec.features[:numeric]]
        for name, levels in spec.categories.items():
            cells = table.columns[table.find(name)]
            codes = find_labels(cells, levels)
            if new := {
                c
                for c, code in zip(cells, codes, strict=True)
                if code < 0 and not _is_blank(c, False)
            }:
                logger.warning(
                    "%s: '%s' has the unknown categories %s, which count as empty.",
                    self.path,
                    name,
                    abridge(sorted(new)),
                )
            columns += [(codes == code).astype(np.float64) for code in range(len(levels))]
        reader = self.model_copy(
            update={"task": "classification" if spec.classes else "regression"}
        )
        targets, classes = reader._targets(table, numbers, names)
        samples = Samples(torch.from_numpy(np.column_stack(columns)), targets)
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

    def _features(
        self, table: Table, numbers: Numbers, names: list[str]
    ) -> tuple[NDArray[np.float64], tuple[str, ...], dict[str, tuple[str, ...]]]:
        forced = {table.find(name, "data.categorical") for name in self.categorical}
        numeric: dict[str, NDArray[np.float64]] = {}
        indicators: dict[str, NDArray[np.float64]] = {}
        categories: dict[str, tuple[str, ...]] = {}
        remedy = "Correct it, or list the column in data.categorical or data.ignore."
        for name in names:
            cells = table.columns[name]
            if name not in forced and _mostly_numbers(cells):
                numeric[name] = numbers.column(name, remedy)
                continue
            codes, levels = number_labels(["" if _is_blank(c, False) else c for c in cells])
            if name not in forced and len(levels) > max(_FEW_VALUES, len(cells) / 2):
                raise InputError(
                    f"{self.path}: column '{name}' holds {len(levels):,} different texts "
                    f"({abridge(levels, 3)}), like names or dates. List it in data.ignore, or in "
                    "data.categorical to keep it."
                )
            require_memory(
                32 * len(cells) * (len(indicators) + len(levels)),
                f"{self.path}: an indicator for each of the {len(levels):,} values of '{name}'",
                "List it in data.ignore.",
            )
            categories[name] = tuple(level for level in levels if level)
            indicators |= {
                f"{name}={level}": (codes == code).astype(np.float64)
                for code, level in enumerate(levels)
                if level
            }
        if gaps := [name for name, values in numeric.items() if np.isnan(values).any()]:
            logger.warning(
                "%s: empty cells in %s take the column's mean.", self.path, abridge(gaps)
            )
        features = numeric | indicators
        if not features:
            raise InputError(f"{self.path}: every feature column is empty. Fill one in.")
        return np.stack(list(features.values()), axis=1), tuple(features), categories

    def _targets(
        self, table: Table, numbers: Numbers, names: tuple[str, ...]
    ) -> tuple[torch.Tensor, tuple[str, ...]]:
        remedy = 'Correct it, or set data.task = "classification".'
        if self.task == "regression" or len(names) != 1:
            columns = np.array([numbers.column(name, remedy) for name in names])
            return torch.from_numpy(columns.reshape(len(names), len(table.lines)).T.copy()), ()
        target = names[0]
        cells = table.columns[target]
        if all(map(is_number, set(cells))) or (self.task is None and _mostly_numbers(cells)):
            values = numbers.column(target, remedy)
            whole = bool((values == np.rint(values)).all())
            if self.task is None and not (whole and len(np.unique(values)) <= _FEW_VALUES):
                return torch.from_numpy(values)[:, None], ()
            cells = tuple(f"{value:.15g}" for value in values)
        labels, classes = number_labels(cells)
        return torch.from_numpy(labels), classes


def with_targets(table: Table, target: str) -> Table:
    """The rows that have a value in the column `target`."""
    cells = table.columns[target]
    numeric = _mostly_numbers(cells)
    missing = [row for row, cell in enumerate(cells) if _is_blank(cell, numeric)]
    if len(missing) == len(cells):
        raise InputError(f"data.target: column '{target}' of {table.path} is empty. Fill it in.")
    if not missing:
        return table
    lines = abridge(table.lines[row] for row in missing)
    logger.warning("%s: leaving out the rows with no '%s' (line %s).", table.path, target, lines)
    return table.keep(sorted(set(range(len(cells))).difference(missing)))


def client_numbers(table: Table, column: str) -> Integers:
    if "" in (cells := table.columns[column]):
        place = table.place(column, cells.index(""))
        raise InputError(f"{place}: the row belongs to no client. Fill in the cell.")
    return number_labels(cells)[0]


def _is_blank(cell: str, among_numbers: bool) -> bool:
    """Among text, "none" and "-" may be real categories."""
    return is_missing(cell) and (among_numbers or fold(cell) not in ("none", "-"))


def _mostly_numbers(cells: tuple[str, ...]) -> bool:
    filled = [cell for cell in cells[:1000] if not is_missing(cell)] or [
        cell for cell in cells if not is_missing(cell)
    ]
    return 2 * sum(map(is_number, filled)) > len(filled)
