"""How a report is to score and present its runs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from fedsim.core.directions import Direction
from fedsim.core.errors import InputError

_INCHES = (1.5, 40)
_MOST_DECIMALS = 12


@dataclass(frozen=True)
class ReportOptions:
    """`fedsim.report` describes the fields."""

    metric: str | None = None
    target: float | None = None
    at: str | None = None
    baseline: str | None = None
    columns: str | None = None
    better: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    order: Sequence[str] = ()
    decimals: int | None = None
    size: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.target is not None and not math.isfinite(self.target):
            raise InputError("--target: give a finite number.")
        for name, direction in self.better.items():
            if direction not in get_args(Direction):
                raise InputError(f"--better {name}: give {name}=higher or {name}=lower.")
        if self.at is not None and not re.fullmatch(r"best|last(-[1-9]\d*)?", str(self.at)):
            raise InputError(
                f"--at {self.at}: give last, best, or last-N for the mean of the last N "
                "evaluations, as in last-5."
            )
        if self.decimals not in (None, *range(_MOST_DECIMALS + 1)):
            raise InputError(f"--decimals: give a whole number from 0 to {_MOST_DECIMALS}.")
        least, most = _INCHES
        if self.size and (len(self.size) != 2 or not all(least <= s <= most for s in self.size)):
            raise InputError(
                f"--size: give a width and a height in inches, each from {least} to {most}."
            )
