"""Listening to a Flower app's strategy. Flower itself only prints its results.

Flower's loop, a workflow or a loop of the app's own may drive a strategy, and a subclass may
replace any method. So methods are wrapped when they are looked up, on every strategy of either API.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Result, Strategy

from fedsim.core.errors import InputError
from fedsim.experiments.flower_apps.recorder import Recorder
from fedsim.experiments.flower_apps.rounds import EVALUATE, SERVER, TRAIN
from fedsim.runtimes.flower_internals.older_api import OlderStrategy, as_array_record

Call = partial[Any]
"""A call that is yet to be made, with its arguments."""
Hook = Callable[[object, Call], Any]


@contextmanager
def listening(recorder: Recorder, nodes: int) -> Iterator[None]:
    listener = _Listener(recorder, nodes)
    shared: dict[str, Hook] = {
        "configure_evaluate": listener.configure_evaluation,
        "aggregate_evaluate": listener.aggregate_evaluation,
    }
    newer: dict[str, Hook] = {
        "start": listener.start,
        "configure_train": listener.configure_training,
        "aggregate_train": listener.aggregate_training,
    }
    older: dict[str, Hook] = {
        "initialize_parameters": listener.initialize,
        "configure_fit": listener.configure_training,
        "aggregate_fit": listener.aggregate_training,
        "evaluate": listener.evaluate_on_server,
    }
    with _hooked(Strategy, shared | newer), _hooked(OlderStrategy, shared | older):
        yield


@contextmanager
def _hooked(base: type, hooks: dict[str, Hook]) -> Iterator[None]:
    """Only the outermost call counts, where one strategy wraps another."""
    running: set[str] = set()

    def look_up(strategy: object, name: str) -> Any:
        method = object.__getattribute__(strategy, name)
        if name not in hooks or name in running or not callable(method):
            return method

        @wraps(method)
        def hooked(*arguments: Any, **options: Any) -> Any:
            running.add(name)
            try:
                return hooks[name](strategy, partial(method, *arguments, **options))
            finally:
                running.discard(name)

        return hooked

    with patch.object(base, "__getattribute__", look_up):
        yield


class _Listener:
    def __init__(self, recorder: Recorder, nodes: int) -> None:
        self._recorder, self._nodes = recorder, nodes

    def start(self, strategy: object, call: Call) -> Any:
        _require_enough_nodes(strategy, self._nodes)
        self._recorder.begin_loop(type(strategy).__name__)
        result = self._with_evaluation_heard(strategy, call)()
        if isinstance(result, Result):
            by_phase = {
                TRAIN: result.train_metrics_clientapp,
                EVALUATE: result.evaluate_metrics_clientapp,
                SERVER: result.evaluate_metrics_serverapp,
            }
            self._recorder.note_history(by_phase)
            self._recorder.note_final_model(as_array_record(result.arrays))
        self._recorder.end_loop()
        return result

    def initialize(self, strategy: object, call: Call) -> Any:
        _require_enough_nodes(strategy, self._nodes)
        self._recorder.begin_loop(type(strategy).__name__)
        return call()

    def configure_training(self, strategy: object, call: Call) -> Any:
        _require_enough_nodes(strategy, self._nodes)
        self._recorder.begin_training(type(strategy).__name__, _number(call), _model(call))
        return call()

    def aggregate_training(self, strategy: object, call: Call) -> Any:
        result = call()
        arrays, metrics = result if _is_pair(result) else (result, None)
        self._recorder.note_aggregate(id(strategy), as_array_record(arrays))
        self._recorder.note_metrics(TRAIN, _number(call), _metrics(metrics))
        return result

    def configure_evaluation(self, strategy: object, call: Call) -> Any:
        self._recorder.note_evaluated_model(_number(call), _model(call))
        return call()

    def aggregate_evaluation(self, strategy: object, call: Call) -> Any:
        result = call()
        self._recorder.note_metrics(EVALUATE, _number(call), _metrics(result))
        return result

    def evaluate_on_server(self, strategy: object, call: Call) -> Any:
        self._recorder.note_evaluated_model(_number(call), _model(call))
        result = call()
        self._recorder.note_metrics(SERVER, _number(call), _metrics(result))
        return result

    def _with_evaluation_heard(self, strategy: object, start: Call) -> Call:
        bound = inspect.signature(start.func).bind(*start.args, **start.keywords)
        holder = start.keywords if "evaluate_fn" in start.keywords else bound.arguments
        if not callable(evaluate := holder.get("evaluate_fn")):
            return start

        @wraps(evaluate)
        def heard(*arguments: Any, **options: Any) -> Any:
            return self.evaluate_on_server(strategy, partial(evaluate, *arguments, **options))

        holder["evaluate_fn"] = heard
        return (
            start if holder is start.keywords else partial(start.func, *bound.args, **bound.kwargs)
        )


# Apps rename the arguments of the methods that they replace, so these go by type.


def _number(call: Call) -> int | None:
    """The app's own number for the round."""
    return next((v for v in (*call.args, *call.keywords.values()) if type(v) is int), None)


def _model(call: Call) -> ArrayRecord | None:
    return next(filter(None, map(as_array_record, (*call.args, *call.keywords.values()))), None)


def _metrics(result: object) -> Mapping[str, Any]:
    """The older API returns the loss beside the other metrics."""
    if isinstance(result, tuple) and _is_pair(result):
        loss, others = result
        return {**_metrics(others), **({} if loss is None else {"loss": loss})}
    return result if isinstance(result, Mapping) else {}


def _is_pair(result: object) -> bool:
    return isinstance(result, tuple) and len(result) == 2


def _require_enough_nodes(strategy: object, nodes: int) -> None:
    """Flower would wait for the rest without end."""
    for name, least in vars(strategy).items():
        if name.startswith("min_") and name.endswith(("_nodes", "_clients")) and least > nodes:
            raise InputError(
                f"partition.clients: the app's strategy has {name} = {least}, and there are "
                f"{nodes}. Add --set partition.clients={least}."
            )
    if (wrapped := getattr(strategy, "strategy", None)) is not None:
        _require_enough_nodes(wrapped, nodes)
