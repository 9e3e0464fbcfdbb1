"""What a run comes to."""

import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import nn

from fedsim.federation.round_log import SUMMED

_SPLITS = ("test_", "validation_", "train_")


@dataclass(frozen=True)
class Result:
    folder: Path
    summary: dict[str, Any]
    """The content of summary.json."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""
    model: nn.Module = field(repr=False)
    """The trained module, on the CPU and in evaluation mode."""


def summarise_run(status: str, rounds: int, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """`rounds` is how many the model has had; a diverged round's row counts only as work."""
    evaluated = [
        scores
        for row in rows[:rounds]
        if (scores := {key: value for key, value in row.items() if key.startswith(_SPLITS)})
    ]
    return {
        "status": status,
        "rounds": rounds,
        **(evaluated[-1] if evaluated else {}),
        **{name: sum(row.get(name, 0) for row in rows) for name in (*SUMMED, "seconds")},
        "rejected_updates": sum(len(row.get("rejected", ())) for row in rows),
        "versions": {
            "fedsim": version("fedsim-lab"),
            "python": platform.python_version(),
            **{package: version(package) for package in ("torch", "flwr", "numpy")},
        },
    }
