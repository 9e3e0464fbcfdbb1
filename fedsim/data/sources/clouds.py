"""Two point clouds, paired so that one is the inputs and the other the targets."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator

from fedsim.core.errors import InputError
from fedsim.core.randomness import generator
from fedsim.data.pairing import optimal_pairing
from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, Encoding, RawData, Wanted
from fedsim.data.spec import DataSpec
from fedsim.data.tables.numbers import DecimalMark, Numbers
from fedsim.data.tables.reading import Table, read_table


class PointClouds(DataSource):
    """Points and where they should go: two CSV files with a column a coordinate, or random ones."""

    path: Path | None = None
    """The points. Left out: both clouds are standard normal."""
    to: Path | None = None
    """The goals, as many as the points."""
    pairing: Literal["rows", "optimal"] = "rows"
    """Row with row, or so that the sum of the squared distances is least."""
    points: PositiveInt = 16
    """How many random points."""
    dimension: PositiveInt = 2
    """Their dimension."""
    decimal: DecimalMark | None = None
    """The files' decimal mark. Left out: detected."""
    encoding: Encoding | None = None
    """Their encoding, such as "cp1251". Left out: UTF-8, UTF-16 or Windows-1252, detected."""
    test_fraction: float = Field(0.0, ge=0, lt=1)
    """The share of the pairs held out for testing."""
    standardize: bool = False
    """Scale points and goals, each to zero mean and unit variance."""

    defaults: ClassVar[dict[str, dict[str, Any]]] = {"partition": {"clients": 1}}

    @model_validator(mode="after")
    def _both_files_or_neither(self) -> Self:
        if (self.path is None) != (self.to is None):
            raise ValueError("give both data.path and data.to, or neither")
        return self

    def unused_options(self) -> dict[str, str]:
        if self.path is None:
            return dict.fromkeys(("decimal", "encoding"), "without data.path no file is read")
        return dict.fromkeys(("points", "dimension"), "the points come from data.path")

    def load(self, wanted: Wanted) -> RawData:
        if self.path is None or self.to is None:
            names = tuple(f"x{axis}" for axis in range(self.dimension))
            shape = (2, self.points, self.dimension)
            points, goals = generator(wanted.seed, "clouds").standard_normal(shape)
        else:
            first, second = (
                read_table(path, self.encoding, "data.encoding") for path in (self.path, self.to)
            )
            names = tuple(first.columns)
            points, goals = self._coordinates(first, names), self._coordinates(second, names)
            if points.shape != goals.shape:
                raise InputError(
                    f"data.to: {self.to} has {len(goals):,} points of dimension {goals.shape[1]}, "
                    f"and {self.path} {len(points):,} of dimension {points.shape[1]}. A flow moves "
                    "each point to one place, so make them match."
                )
        if self.pairing == "optimal":
            goals = goals[optimal_pairing(points, goals)]
        spec = DataSpec(kind="tensor", input_shape=(len(names),), features=names, targets=names)
        return RawData(spec, Samples(torch.from_numpy(points), torch.from_numpy(goals)))

    def _coordinates(self, table: Table, names: tuple[str, ...]) -> NDArray[np.float64]:
        """The columns in the order of `names` if the table has those, or else in its own."""
        table.require_header()
        ordered = [column for name in names if (column := table.match(name))]
        has_them = len(ordered) == len(names) == len(table.columns)
        columns = ordered if has_them else list(table.columns)
        numbers = Numbers(table, self.decimal, 'Set data.decimal = "." or ",".')
        values = numbers.matrix(columns)
        for row, column in np.argwhere(np.isnan(values)):
            raise InputError(f"{table.place(columns[column], row)}: the cell is empty. Fill it in.")
        return values
