"""The runs that a sweep is made of."""

import math
import re
import zlib
from collections import Counter
from itertools import product
from typing import Any

from pydantic import BaseModel

from fedsim.core.errors import InputError, suggest
from fedsim.experiments.scenario.sweep import TUNE, SweepSettings

_MAX_CELLS = 100_000
_MAX_NAME = 160


class Cell(BaseModel, frozen=True):
    variant: str
    point: dict[str, Any]
    """Its value of each key of the grid."""
    tuned: dict[str, Any]
    seed: int

    @property
    def folder_name(self) -> str:
        values = (f"{key}={_compact(value)}" for key, value in (self.point | self.tuned).items())
        setting = ",".join(filter(None, [self.variant, *values]))
        name = re.sub(r"[^\w.,=+-]+", "_", setting).lstrip(".-=+")
        # Names that differ only in what a folder's name cannot hold still get a folder each.
        if name != setting.replace(" ", "_") or len(name.encode()) > _MAX_NAME:
            start = name.encode()[:_MAX_NAME].decode(errors="ignore")
            name = f"{start}-{zlib.crc32(setting.encode()):08x}".lstrip("-")
        return ",".join(filter(None, [name, f"seed={self.seed}"]))

    def overrides(self, settings: SweepSettings) -> dict[str, Any]:
        own = settings.variants.get(self.variant, {})
        fixed = {key: value for key, value in own.items() if not key.startswith(TUNE)}
        return fixed | self.point | self.tuned | {"seed": self.seed}


def _compact(value: Any) -> str:
    return "x".join(map(_compact, value)) if isinstance(value, list) else str(value)


def cells_of(settings: SweepSettings, first_seed: int) -> list[Cell]:
    tunings = {name: _tuning(settings, own) for name, own in settings.variants.items()}
    tunings = tunings or {"": settings.tune}
    for keys in tunings.values():
        if "seed" in settings.over | keys:
            raise InputError("--over seed: seeds are not a key of the grid. Use --seeds N.")
        if both := keys.keys() & settings.over.keys():
            raise InputError(f"sweep.tune: {both.pop()} is in sweep.over too. Keep it in one.")
    for name, own in settings.variants.items():
        if both := own.keys() & settings.over.keys():
            raise InputError(
                f"sweep.over: the variant '{name}' sets {both.pop()} too. Keep it in one of them."
            )
    if settings.against is not None and settings.against not in settings.over:
        hint = suggest(settings.against, settings.over) if settings.over else "Add it there."
        raise InputError(f"sweep.against: '{settings.against}' is not in sweep.over. {hint}")
    count = settings.seeds * _size(settings.over) * sum(map(_size, tunings.values()))
    if count > _MAX_CELLS:
        raise InputError(f"sweep: that is {count:,} runs. Split it into sweeps of {_MAX_CELLS:,}.")
    cells = [
        Cell(variant=variant, point=point, tuned=tuned, seed=seed)
        for seed in range(first_seed, first_seed + settings.seeds)
        for variant, tuning in tunings.items()
        for point in _points(settings.over)
        for tuned in _points(tuning)
    ]
    ((name, uses),) = Counter(cell.folder_name.casefold() for cell in cells).most_common(1)
    if uses > 1:
        raise InputError(f"sweep: two runs would share the folder {name}. Rename or remove one.")
    return cells


def _tuning(settings: SweepSettings, variant: dict[str, Any]) -> dict[str, Any]:
    """What a variant fixes is not tuned for it."""
    common = {key: values for key, values in settings.tune.items() if key not in variant}
    return common | {k.removeprefix(TUNE): v for k, v in variant.items() if k.startswith(TUNE)}


def _points(grid: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _size(grid: dict[str, Any]) -> int:
    return math.prod(map(len, grid.values()))
