"""The runs that a sweep is made of."""

import re
from dataclasses import dataclass
from itertools import product
from typing import Any

from fedsim.errors import InputError, suggest
from fedsim.sweeps.settings import SweepSettings


@dataclass(frozen=True)
class Cell:
    variant: str
    point: dict[str, Any]
    """Its value of each key of the grid."""
    seed: int
    overrides: dict[str, Any]

    def label(self, *without: str | None) -> str:
        """What sets it apart from the other cells, the seed aside."""
        parts = [describe(key, value) for key, value in self.point.items() if key not in without]
        return ", ".join(filter(None, [self.variant, *parts]))

    @property
    def folder_name(self) -> str:
        parts = [self.variant, *(f"{key}={_compact(value)}" for key, value in self.point.items())]
        name = ",".join(filter(None, [*parts, f"seed={self.seed}"]))
        return re.sub(r"[^\w.,=+-]+", "_", name).lstrip(".-")


def _compact(value: Any) -> str:
    return "x".join(map(_compact, value)) if isinstance(value, list) else str(value)


def describe(key: str, value: Any) -> str:
    last = key.rpartition(".")[2]
    return str(value) if last in ("name", "kind") else f"{last} = {value}"


def cells_of(settings: SweepSettings, first_seed: int) -> list[Cell]:
    if "seed" in settings.over:
        raise InputError("--over seed: seeds are not a key of the grid. Use --seeds N.")
    if settings.against is not None and settings.against not in settings.over:
        hint = suggest(settings.against, settings.over) if settings.over else "Add it there."
        raise InputError(f"sweep.against: '{settings.against}' is not in sweep.over. {hint}")
    points = [dict(zip(settings.over, v, strict=True)) for v in product(*settings.over.values())]
    cells = [
        Cell(variant, point, seed, overrides | point | {"seed": seed})
        for seed in range(first_seed, first_seed + settings.seeds)
        for variant, overrides in (settings.variants or {"": {}}).items()
        for point in points
    ]
    names = [cell.folder_name.casefold() for cell in cells]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"sweep: two runs would share the folder {twice}. Rename or remove one.")
    return cells
