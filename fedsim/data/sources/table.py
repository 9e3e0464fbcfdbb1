"""Tables: numeric and categorical features, and a target."""

import logging
import re
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.core.errors import InputError, abridge
from fedsim.core.limits import require_memory
from fedsim.core.randomness import Integers
from fedsim.data import columns
from fedsim.data.features import refuse_identifier, require_categories
from fedsim.data.samples import Samples
from fedsim.data.source import RawData, Wanted
from fedsim.data.sources.table_files import Tables, TableSource
from fedsim.data.spec import DataSpec
from fedsim.data.tables.notation import is_number
from fedsim.data.tables.reading import Table
from fedsim.data.targets import FEW_VALUES, are_whole, require_learnable

logger = logging.getLogger(__name__)

_BYTES_PER_INDICATOR = 8  # in float64, or in float32 with room for the rest of the run
_RESAVED_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?")


class CsvTable(TableSource):
    """A table with a header row. Text columns become one indicator for each category."""

    target: str | list[str] | None = None
    """The column to predict, or for regression several. Left out: the last one."""
    task: Literal["classification", "regression", "density"] | None = None
    """Left out: classification if the target is text or a few whole numbers, and asked for where
    the values leave it open. With "density" there is no target."""
    ignore: list[str] = []
    """Columns that are not features, such as identifiers."""
    categorical: list[str] = []
    """Columns to treat as categories although they hold numbers or many values."""
    numeric: list[str] = []
    """Columns to treat as quantities although they look like identifiers."""

    def load(self, wanted: Wanted) -> RawData:
        tables = self.read(wanted)
        if wanted.spec is None:
            features, targets = self._roles(tables)
        else:
            features = tuple(map(tables.find, wanted.spec.feature_columns))
            targets = wanted.spec.targets
        tables.drop_rows_without(targets)
        table = tables.joined([*features, *targets])
        if (spec := wanted.spec) is None:
            spec, inputs = self._features(tables, table, features)
        else:
            codes = columns.known_codes(table, spec)
            inputs = tables.numbers(spec.numeric_columns, "Correct it.", codes)
        labels, classes = self._targets(tables, table, targets, spec.classes)
        if classes and wanted.spec is None:
            place = f"column '{targets[0]}' of {self.path}"
            require_learnable(classes, len(labels), wanted.least_classes, place)
        spec = spec.model_copy(update={"classes": classes, "targets": tuple(targets)})
        samples, rows = Samples(torch.from_numpy(inputs), labels), tables.training_rows
        test = samples[rows:] if rows < len(samples) else None
        groups = tables.clients()
        return RawData(spec, samples[:rows], test, groups, held_owners=tables.held_owners(groups))

    def _roles(self, tables: Tables) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The columns of the features, and those of the targets."""
        table = tables.train[0]
        names_columns = self.target or self.ignore or self.categorical or self.numeric
        if not (names_columns or tables.client_column):
            table.require_header()
        unused = {tables.find(name, "data.ignore") for name in self.ignore} | {tables.client_column}
        usable = [name for name in tables.names() if name not in unused]
        targets = self._target_names(table, usable)
        if not (features := tuple(name for name in usable if name not in targets)):
            raise InputError(
                f"{self.path} needs a feature and a target, and has {len(usable)} column to use. "
                "Separate its columns with commas, semicolons or tabs."
            )
        self._warn_of_doubtful_columns(table, features, targets)
        return features, targets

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
        self, table: Table, features: tuple[str, ...], targets: tuple[str, ...]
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

    def _listed(self, tables: Tables, option: str, features: tuple[str, ...]) -> set[str]:
        listed = [tables.find(name, f"data.{option}") for name in getattr(self, option)]
        if unused := [f"'{name}'" for name in listed if name not in features]:
            logger.warning("data.%s has no effect on %s: not a feature.", option, abridge(unused))
        return set(listed)

    def _features(
        self, tables: Tables, table: Table, names: tuple[str, ...]
    ) -> tuple[DataSpec, NDArray[np.float64]]:
        """The columns' kinds, and the inputs as `DataSpec.expand` takes them."""
        categorical = self._listed(tables, "categorical", names)
        quantities = self._listed(tables, "numeric", names)
        for name in categorical & quantities:
            raise InputError(f"data.numeric: '{name}' is in data.categorical too. Choose one.")
        numeric: list[str] = []
        texts: list[str] = []
        for name in names:
            has_numbers = name not in categorical and table.columns[name].are_mostly_numbers()
            (numeric if has_numbers or name in quantities else texts).append(name)
        categories, codes = self._categories(table, texts, categorical)
        if not numeric and not codes:
            raise InputError(f"{self.path}: every feature column is empty. Fill one in.")
        remedy = "Correct it, or list the column in data.categorical or data.ignore."
        inputs = tables.numbers(numeric, remedy, codes)
        for name, values in zip(numeric, inputs.T, strict=False):
            if name not in quantities and len(names) > 1:  # the only feature is surely meant
                refuse_identifier(name, values, tables.sizes, f"{self.path}: column '{name}'")
        if gaps := [numeric[column] for column in np.flatnonzero(np.isnan(inputs).any(axis=0))]:
            logger.warning(
                "%s: empty cells in %s take the column's mean.", self.path, abridge(gaps)
            )
        spec = DataSpec(
            kind="table",
            input_shape=(),
            decimal_marks=tables.decimal_marks(numeric),
            encoding=self.encoding,
            sheet=self.sheet,
        )
        return spec.with_columns(numeric, categories), inputs

    def _categories(
        self, table: Table, names: list[str], forced: set[str]
    ) -> tuple[dict[str, tuple[str, ...]], list[Integers]]:
        categories: dict[str, tuple[str, ...]] = {}
        codes = []
        for name in names:
            found, levels = columns.categories_of(table, name)
            categories[name] = levels
            codes += [found] if levels else []
            if name not in forced:
                require_categories(levels, len(found), f"{self.path}: column '{name}'")
            require_memory(
                _BYTES_PER_INDICATOR * len(found) * sum(map(len, categories.values())),
                f"{self.path}: an indicator for each of the {len(levels):,} values of '{name}'",
                "List it in data.ignore.",
            )
        if empty := [f"'{name}'" for name, levels in categories.items() if not levels]:
            logger.warning(
                "%s: leaving out %s, with no value in any row.", self.path, abridge(empty)
            )
        return categories, codes

    def _targets(
        self, tables: Tables, table: Table, names: tuple[str, ...], known: tuple[str, ...]
    ) -> tuple[torch.Tensor, tuple[str, ...]]:
        remedy = 'Correct it, or set data.task = "classification".'
        if self.task == "regression" or len(names) != 1:
            return torch.from_numpy(tables.numbers(names, remedy)), ()
        (target,), values = names, None
        cells = table.columns[target]
        if cells.are_mostly_numbers() and (
            self.task is None or all(map(is_number, cells.distinct()[1]))
        ):
            values = tables.numbers(names, remedy)[:, 0]
            are_few = are_whole(values) and len(np.unique(values)) <= FEW_VALUES
            if self.task is None and not are_few:
                return torch.tensor(values)[:, None], ()
        labels, classes = columns.classes_of(table, target, values, known)
        return torch.from_numpy(labels), classes
