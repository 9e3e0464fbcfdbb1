"""What is known of one round of a Flower app, and the row of metrics that it gives."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import Message
from torch import Tensor

from fedsim.experiments.run_folder import is_number

TRAIN, EVALUATE, SERVER = "train", "evaluate", "server"
_WEIGHTS = ("num-examples", "num_examples")
_SPELLINGS = {"test_loss": ("loss",), "test_accuracy": ("accuracy", "acc")}
_PREFIXES = ("", "test_", "eval_", "val_", "centralized_")
_OWN_NAMES = ("round", "seconds", "cohort", "bytes_down", "bytes_up", "dropped", "void")

Metric = tuple[str, str]
"""A phase, and the app's name for a number of that phase."""


@dataclass
class Round:
    number: int
    is_configured: bool
    """Whether a strategy began it, and not merely an exchange of messages."""
    group: str = ""
    """The `group_id` of its messages."""
    seconds: float = 0.0
    bytes_down: int = 0
    bytes_up: int = 0
    has_trained: dict[int, bool] = field(default_factory=dict)
    """By client: whether its last reply to a training message was no error."""
    failed: set[int] = field(default_factory=set)
    aggregators: set[int] = field(default_factory=set)
    """The identities of the strategies that aggregated a model."""
    is_void: bool = False
    _totals: dict[Metric, float] = field(default_factory=lambda: defaultdict(float))
    _weights: dict[Metric, float] = field(default_factory=lambda: defaultdict(float))
    _reported: dict[Metric, float] = field(default_factory=dict)

    @property
    def cohort(self) -> int:
        return sum(self.has_trained.values())

    def add_reply(self, phase: str, reply: Message) -> None:
        values, examples = _metrics_in(reply), examples_in(reply)
        weight = 1 if examples is None else examples
        for name, value in _numbers(values).items():
            self._totals[phase, name] += weight * value
            self._weights[phase, name] += weight

    def report(self, phase: str, metrics: Mapping[str, Any]) -> None:
        self._reported |= {(phase, name): value for name, value in _numbers(metrics).items()}

    def metrics(self) -> dict[Metric, float]:
        """Replies give means weighted by examples. What the one strategy reports replaces them."""
        means = {m: self._totals[m] / w if w else float("nan") for m, w in self._weights.items()}
        return means if len(self.aggregators) > 1 else means | self._reported

    def row(self, columns: dict[str, Metric]) -> dict[str, Any]:
        row: dict[str, Any] = {
            "round": self.number,
            "seconds": self.seconds,
            "cohort": self.cohort,
            "bytes_down": self.bytes_down,
            "bytes_up": self.bytes_up,
        }
        row |= {"dropped": {"failed": sorted(self.failed)}} if self.failed else {}
        row |= {"void": True} if self.is_void else {}
        values = self.metrics()
        return row | {name: values[metric] for name, metric in columns.items() if metric in values}


def columns_for(metrics: Collection[Metric]) -> dict[str, Metric]:
    """Each column has one source for the whole run, or a curve would mix two measurements.

    A number keeps the app's name for it, unless that is taken.
    """
    columns: dict[str, Metric] = {}
    phase = evaluating_phase(metrics)
    for column, spellings in _SPELLINGS.items():
        candidates = ((phase, prefix + name) for prefix in _PREFIXES for name in spellings)
        if found := next((metric for metric in candidates if metric in metrics), None):
            columns[column] = found
    for metric in sorted(metrics, key=lambda metric: (SERVER, EVALUATE, TRAIN).index(metric[0])):
        name = metric[1]
        is_taken = name in (*_OWN_NAMES, *_SPELLINGS, *columns) and columns.get(name) != metric
        columns["_".join(metric) if is_taken else name] = metric
    return columns


def evaluating_phase(metrics: Collection[Metric]) -> str:
    return SERVER if any(phase == SERVER for phase, _ in metrics) else EVALUATE


def examples_in(reply: Message) -> float | None:
    values = _metrics_in(reply)
    return next((values[name] for name in _WEIGHTS if is_number(values.get(name))), None)


def _metrics_in(reply: Message) -> dict[str, Any]:
    content = reply.content
    # A NumPyClient's metrics travel as configuration.
    older = [r for name, r in content.config_records.items() if name.endswith("res.metrics")]
    records: list[Mapping[str, Any]] = [*content.metric_records.values(), *older]
    return {name: value for record in records for name, value in record.items()}


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """The older API lets a server report NumPy's and PyTorch's scalars."""
    plain = {
        name: value.item() if isinstance(value, np.generic | Tensor) and not value.ndim else value
        for name, value in values.items()
    }
    return {k: v for k, v in plain.items() if isinstance(v, int | float) and k not in _WEIGHTS}
