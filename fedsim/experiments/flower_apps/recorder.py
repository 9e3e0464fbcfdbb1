"""Following the rounds and the model of a Flower app, from its messages and its strategy."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ArrayRecord, Message

from fedsim.core.errors import RunError
from fedsim.experiments.flower_apps.rounds import (
    EVALUATE,
    SERVER,
    TRAIN,
    Metric,
    Round,
    columns_for,
    evaluating_phase,
)
from fedsim.experiments.flower_apps.updates import UpdateKeeper


class Recorder:
    """A round begins when a strategy configures it, however many exchanges it then takes.

    A loop is one series of the app's own round numbers, such as one call of a strategy's `start`.
    """

    def __init__(self, write: Callable[[dict[str, Any]], None], first_node: int) -> None:
        """`write` gets each row as its round ends. `rows` adds what became known later."""
        self._write, self._first_node = write, first_node
        self.keeper: UpdateKeeper | None = None
        self.strategy: str | None = None
        """The name of its class."""
        self._rounds: list[Round] = []
        self._ended = 0
        self._began_at = 0.0
        self._loop: list[Round] = []
        self._numbered: dict[int | None, Round] = {}
        """The rounds of this loop, by the app's numbers."""
        self._metrics: dict[Metric, None] = {}
        self._first_failure: str | None = None
        self._sent: list[bytes] | None = None
        self._model: ArrayRecord | None = None
        self._has_lost_metrics = False

    @property
    def model(self) -> ArrayRecord | None:
        return None if self._has_several_models else self._model

    @property
    def _has_several_models(self) -> bool:
        return any(len(round.aggregators) > 1 for round in self._rounds)

    def rows(self) -> list[dict[str, Any]]:
        columns = columns_for(self._all_metrics())
        return [round.row(columns) for round in self._rounds[: self._ended]]

    def evaluated_by(self) -> str | None:
        """Where `test_loss` and `test_accuracy` come from."""
        metrics = self._all_metrics()
        if not columns_for(metrics).keys() & {"test_loss", "test_accuracy"}:
            return None
        return "server" if evaluating_phase(metrics) == SERVER else "clients"

    def gaps(self) -> dict[str, str]:
        """The figures that could not be had, each with a sentence that says why."""
        gaps = {}
        if not all(round.is_configured for round in self._rounds):
            gaps["rounds"] = (
                "No strategy configured the app's rounds, so each exchange of training messages "
                "counts as one, or each group_id where they have one."
            )
        if self._has_several_models:
            gaps["model"] = "No model is saved: several strategies each aggregated one in a round."
            gaps["server_metrics"] = "The metrics are means over all replies, not the strategies'."
        elif self._model is None:
            gaps["model"] = "No model is saved: no strategy of the app aggregated or returned one."
        if self.keeper is not None and not self.keeper.kept:
            gaps["updates"] = (
                "No update is recorded: no chosen client answered a chosen round with one model "
                "in plain arrays."
            )
        is_unheard = "rounds" in gaps and evaluating_phase(self._all_metrics()) != SERVER
        if is_unheard or self._has_lost_metrics:
            gaps["server_metrics"] = (
                "What the app's server measured is not recorded: no strategy reported it for a "
                "round."
            )
        return gaps

    def begin_loop(self, strategy: str) -> None:
        self.end_loop()
        self.strategy = strategy

    def end_loop(self) -> None:
        self._end_round()
        self._loop, self._numbered = [], {}

    def begin_training(self, strategy: str, number: int | None, model: ArrayRecord | None) -> None:
        self.strategy = self.strategy or strategy
        if number is None or not self._loop or self._numbered.get(number) is not self._loop[-1]:
            self._numbered[number] = self._begin_round(is_configured=True)
            self._sent = _contents(model)

    def note_aggregate(self, strategy: int, model: ArrayRecord | None) -> None:
        if model is not None and self._loop:
            self._loop[-1].aggregators.add(strategy)
            self._model = model

    def note_evaluated_model(self, number: int | None, model: ArrayRecord | None) -> None:
        """This replaces the aggregate, from which a server may have taken a step of its own."""
        if model is not None and self._loop and self._find(number) is (round := self._loop[-1]):
            round.is_void = not round.aggregators and _contents(model) == self._sent
            self._model = model

    def note_final_model(self, model: ArrayRecord | None) -> None:
        self._model = model or self._model

    def note_metrics(self, phase: str, number: int | None, metrics: Mapping[str, Any]) -> None:
        if (round := self._find(number)) is not None:
            round.report(phase, metrics)

    def note_history(self, by_phase: Mapping[str, Mapping[int, Any]]) -> None:
        """The metrics that a loop returns, by its rounds' numbers. Round 0 precedes training."""
        numbered = self._numbered
        last = max((number for history in by_phase.values() for number in history), default=0)
        if not numbered and last == len(self._loop):
            numbered = dict(enumerate(self._loop, start=1))
        for phase, history in by_phase.items():
            for number, metrics in history.items():
                if number in numbered and isinstance(metrics, Mapping):
                    numbered[number].report(phase, metrics)
                elif number and metrics:
                    self._has_lost_metrics = True

    def observe(self, messages: list[Message], replies: list[Message]) -> None:
        phases = {
            m.metadata.message_id: m.metadata.message_type.partition(".")[0] for m in messages
        }
        training = [m for m in messages if phases[m.metadata.message_id] == TRAIN]
        if training and not self._continues(group := training[0].metadata.group_id):
            self._begin_round(is_configured=False).group = group
        if not self._rounds:
            return
        round = self._rounds[-1]
        round.bytes_down += sum(map(_bytes, training))
        sent = {message.metadata.message_id: message for message in training}
        for reply in replies:
            phase = phases[reply.metadata.reply_to_message_id]
            client = reply.metadata.src_node_id - self._first_node
            if phase == TRAIN:
                round.has_trained[client] = not reply.has_error()
                round.bytes_up += _bytes(reply)
            if reply.has_error():
                round.failed.add(client)
                if phase == TRAIN and self._first_failure is None:
                    self._first_failure = str(reply.error.reason).rstrip()
            elif phase in (TRAIN, EVALUATE):
                round.add_reply(phase, reply)
                if phase == TRAIN and self.keeper is not None:
                    message = sent[reply.metadata.reply_to_message_id]
                    self.keeper.keep(round.number, client, message, reply)

    def _continues(self, group: str) -> bool:
        """Whether training messages of this group belong to the round that is under way."""
        return any(r.is_configured or (group and r.group == group) for r in self._loop[-1:])

    def _find(self, number: int | None) -> Round | None:
        """A round that no strategy configured gets the first number that is used during it."""
        if not self._loop:
            return None
        if number and not self._loop[-1].is_configured:
            self._numbered.setdefault(number, self._loop[-1])
        return self._loop[-1] if number is None else self._numbered.get(number)

    def _begin_round(self, is_configured: bool) -> Round:
        self._end_round()
        round = Round(len(self._rounds) + 1, is_configured)
        self._rounds.append(round)
        self._loop.append(round)
        self._began_at, self._sent = time.perf_counter(), None
        return round

    def _end_round(self) -> None:
        if self._ended == len(self._rounds):
            return
        # Flower would go on to the end, and report success, if no client could ever train.
        if self._first_failure is not None and not any(round.cohort for round in self._rounds):
            self._model = None
            raise RunError(f"Every client failed to train. The first said:\n{self._first_failure}")
        round = self._rounds[-1]
        round.seconds = time.perf_counter() - self._began_at
        self._ended += 1
        self._metrics |= dict.fromkeys(round.metrics())
        self._write(round.row(columns_for(self._metrics)))

    def _all_metrics(self) -> dict[Metric, None]:
        return dict.fromkeys(metric for round in self._rounds for metric in round.metrics())


def _contents(model: ArrayRecord | None) -> list[bytes] | None:
    return None if model is None else [array.data for array in model.values()]


def _bytes(message: Message) -> int:
    """Of its arrays, and of the bytes in its configuration, where masked updates travel."""
    if not message.has_content():
        return 0
    content = message.content
    parts: list[Any] = [
        a.data for record in content.array_records.values() for a in record.values()
    ]
    for record in content.config_records.values():
        for value in record.values():
            parts += value if isinstance(value, list) else [value]
    return sum(len(part) for part in parts if isinstance(part, bytes))
