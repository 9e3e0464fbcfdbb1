"""Making a row of metrics for each round of a Flower app, from its messages and its strategy."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, Message

from fedsim.core.errors import RunError
from fedsim.experiments.run_folder import is_number

TRAIN, EVALUATE, SERVER = "train", "evaluate", "server"
_WEIGHTS = ("num-examples", "num_examples")
_NAMES = {"loss": ("loss",), "accuracy": ("accuracy", "acc")}
_PREFIXES = ("", "test_", "eval_", "val_", "centralized_")


@dataclass
class _Round:
    number: int
    began: float = field(default_factory=time.perf_counter)
    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("cohort", "bytes_down", "bytes_up"), 0)
    )
    failed: list[int] = field(default_factory=list)
    replies: dict[tuple[str, str], list[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """By phase and metric: each reply's value and weight."""
    aggregated: dict[tuple[str, str], float] = field(default_factory=dict)

    def row(self) -> dict[str, Any]:
        """A number keeps the app's name for it, unless that is taken."""
        row: dict[str, Any] = {"round": self.number, "seconds": time.perf_counter() - self.began}
        row |= self.counts | ({"dropped": {"failed": self.failed}} if self.failed else {})
        found = {key: _mean(pairs) for key, pairs in self.replies.items()} | self.aggregated
        on_server = any(phase == SERVER for phase, _ in found)
        for metric, names in _NAMES.items():
            keys = ((SERVER if on_server else EVALUATE, p + n) for p in _PREFIXES for n in names)
            if key := next((key for key in keys if key in found), None):
                row[f"test_{metric}"] = found[key]
        for wanted in (SERVER, EVALUATE, TRAIN):
            for (phase, name), value in found.items():
                if phase == wanted and row.setdefault(name, value) is not value:
                    row[f"{phase}_{name}"] = value
        return row


def _mean(pairs: list[tuple[float, float]]) -> float:
    total = sum(weight for _, weight in pairs)
    return sum(value * weight for value, weight in pairs) / total if total else float("nan")


class Recorder:
    """Replies give means weighted by examples. What the strategy aggregates replaces them."""

    def __init__(self, write: Callable[[dict[str, Any]], None], first_node: int) -> None:
        self._write, self._first_node = write, first_node
        self._round = _Round(0)
        self._has_trained = False
        self._first_failure: str | None = None
        self.strategy: str | None = None
        """The class of the strategy that counts the rounds. Without one, each exchange does."""
        self.model: ArrayRecord | None = None
        self._model_of_round: ArrayRecord | None = None

    def begin_round(self) -> None:
        self.end_round()
        self._round = _Round(self._round.number + 1)

    def end_round(self) -> None:
        """Flower would go on to the end, and report success, if no client could ever train."""
        if self._first_failure is not None and not self._has_trained:
            raise RunError(f"Every client failed to train. The first said:\n{self._first_failure}")
        self.model = self._model_of_round or self.model
        if self._round.number:
            self._write(self._round.row())

    def note_metrics(self, phase: str, metrics: Mapping[str, Any] | None) -> None:
        self._round.aggregated |= {(phase, k): v for k, v in _numbers(metrics or {}).items()}

    def note_model(self, arrays: ArrayRecord | None) -> None:
        self._model_of_round = arrays or self._model_of_round

    def observe(self, messages: list[Message], replies: list[Message]) -> None:
        phases = {
            m.metadata.message_id: m.metadata.message_type.partition(".")[0] for m in messages
        }
        if self.strategy is None and TRAIN in phases.values():
            self.begin_round()
        counts = self._round.counts
        counts["bytes_down"] += sum(
            _bytes(m) for m in messages if phases[m.metadata.message_id] == TRAIN
        )
        for reply in replies:
            phase = phases[reply.metadata.reply_to_message_id]
            if reply.has_error():
                self._round.failed.append(reply.metadata.src_node_id - self._first_node)
                if phase == TRAIN and self._first_failure is None:
                    self._first_failure = str(reply.error.reason).rstrip()
                continue
            if phase == TRAIN:
                self._has_trained = True
                counts["cohort"] += 1
                counts["bytes_up"] += _bytes(reply)
            if phase in (TRAIN, EVALUATE):
                self._add_metrics(phase, reply)

    def _add_metrics(self, phase: str, reply: Message) -> None:
        content = reply.content
        # A NumPyClient's metrics travel as configuration.
        older = [r for name, r in content.config_records.items() if name.endswith("res.metrics")]
        records: list[Mapping[str, Any]] = [*content.metric_records.values(), *older]
        values = {name: value for record in records for name, value in record.items()}
        weight = next((values[name] for name in _WEIGHTS if is_number(values.get(name))), 1)
        for name, value in _numbers(values).items():
            self._round.replies[phase, name].append((value, weight))


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {k: v for k, v in values.items() if isinstance(v, int | float) and k not in _WEIGHTS}


def _bytes(message: Message) -> int:
    records = message.content.array_records.values() if message.has_content() else ()
    return sum(len(array.data) for record in records for array in record.values())
