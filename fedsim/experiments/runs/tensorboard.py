"""Metrics for TensorBoard."""

import importlib.util
import math
from pathlib import Path
from typing import Any, Self

from fedsim.core.errors import InputError

_GROUPS = ("test", "validation", "train", "local", "own", "bytes", "risk")


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError(
            "runtime.tensorboard: TensorBoard is not installed. Run `pip install tensorboard`."
        )


class Board:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        self._round = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            self._writer.close()

    def __call__(self, row: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None or row["round"] <= self._round:
            self.__exit__()
            # Rounds that are played again replace those that a crash left.
            self._writer = SummaryWriter(str(self._folder), purge_step=row["round"], flush_secs=5)
        self._round = row["round"]
        for name, value in row.items():
            if name != "round" and isinstance(value, int | float) and math.isfinite(value):
                grouped = name.partition("_")[0] in _GROUPS
                self._writer.add_scalar(name.replace("_", "/", grouped), value, self._round)
