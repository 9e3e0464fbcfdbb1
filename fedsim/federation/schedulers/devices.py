"""The `[devices]` section: simulated speeds and connections."""

import logging
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationInfo, field_validator

from fedsim.core.errors import InputError
from fedsim.core.options import Options
from fedsim.core.randomness import generator
from fedsim.data.tables.numbers import DecimalMark, Numbers
from fedsim.data.tables.reading import Table, read_table
from fedsim.federation.schedulers.clock import Clock, Values

logger = logging.getLogger(__name__)

_TRAITS = ("speed", "upload", "download", "dropout")


class LogNormal(Options):
    median: PositiveFloat
    sigma: NonNegativeFloat = Field(1.0, le=10)


_Spread = float | Annotated[list[float], Field(min_length=2, max_length=2)] | LogNormal


class SimulatedDevices(Options):
    """Each client's speed and connection, for a simulated clock. Off unless the section is present.

    A value is a number, a range `[low, high]` to draw from uniformly, or a log-normal distribution
    `{median = M, sigma = S}`. A client's round takes its download, its work and its upload in turn.
    """

    speed: _Spread = 1000.0
    """Samples' gradients a second."""
    upload: _Spread = 10.0
    """Megabits a second."""
    download: _Spread = 50.0
    """Megabits a second."""
    dropout: _Spread = 0.0
    """The chance of being offline in a round. A log-normal draw above 1 counts as 1."""
    path: Path | None = None
    """A CSV with any of those four columns, which then replace them. It has a row for each client,
    in their order or numbered from 0 in a column `client`."""
    decimal: DecimalMark | None = None
    """That file's decimal mark, if it cannot be detected."""

    @field_validator(*_TRAITS)
    @classmethod
    def _possible(cls, value: Any, info: ValidationInfo) -> Any:
        ends = np.atleast_1d(value.median if isinstance(value, LogNormal) else value)
        holds, wanted = _allowed(str(info.field_name), ends)
        if not holds.all() or ends[0] > ends[-1]:
            raise ValueError(f"give {wanted}, or a range [low, high] of such")
        return value

    def unused_options(self) -> dict[str, str]:
        return {} if self.path else {"decimal": "without devices.path no file is read"}

    def clock(self, population: int, seed: int, deadline: float | None) -> "Clock":
        traits = {name: self._drawn(name, population, seed) for name in _TRAITS}
        if self.path is not None:
            traits |= (read := self._read(read_table(self.path), population))
            for name in read:
                if getattr(self, name) != type(self).model_fields[name].default:
                    logger.warning("devices.%s has no effect: %s has that column.", name, self.path)
        return Clock(**traits, seed=seed, deadline=deadline or np.inf)

    def _drawn(self, name: str, population: int, seed: int) -> Values:
        value, random = getattr(self, name), generator(seed, f"device {name}")
        if isinstance(value, LogNormal):
            drawn = random.lognormal(np.log(value.median), value.sigma, population)
            return np.asarray(np.minimum(drawn, 1) if name == "dropout" else drawn)
        low, high = np.broadcast_to(value, 2)
        return np.asarray(random.uniform(low, high, population))

    def _read(self, table: Table, population: int) -> dict[str, Values]:
        numbers = Numbers(table, self.decimal, 'Set devices.decimal = "." or ",".')
        headers = {name: header for name in (*_TRAITS, "client") if (header := table.match(name))}
        table.refuse_near_misses(_TRAITS, headers.values())
        if not headers.keys() - {"client"}:
            table.require_header()
            raise InputError(
                f"devices.path: {table.path} has none of the columns {', '.join(_TRAITS)}. Name "
                "at least one so."
            )
        if len(table.lines) != population:
            raise InputError(
                f"devices.path: {table.path} has {len(table.lines):,} rows for {population:,} "
                "clients. Give a row for each."
            )
        columns = {name: numbers.column(header) for name, header in headers.items()}
        order = np.arange(population)
        if "client" in headers:
            order = table.by_client(headers["client"], columns.pop("client"), order)
        for name, values in columns.items():
            table.require(headers[name], *_allowed(name, values))
        return {name: values[order] for name, values in columns.items()}


def _allowed(trait: str, values: Values) -> tuple[NDArray[np.bool_], str]:
    if trait == "dropout":
        return (values >= 0) & (values <= 1), "a number from 0 to 1"
    return values > 0, "a number above zero"
