"""Listening to the strategy that a Flower app starts. Flower itself only prints its results."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from flwr.serverapp.strategy import Strategy

from fedsim.core.errors import InputError
from fedsim.experiments.flower_apps.recorder import EVALUATE, SERVER, TRAIN, Recorder
from fedsim.runtimes.flower_internals.older_api import Server, as_array_record


@contextmanager
def listening(recorder: Recorder, nodes: int) -> Iterator[None]:
    """To strategies of the Message API, and to those of the older `server_fn`."""
    start, fit = Strategy.start, Server.fit

    def note_training(arrays: Any, metrics: Any) -> None:
        recorder.note_model(arrays)
        recorder.note_metrics(TRAIN, metrics)

    def note_pair(phase: str) -> Callable[[Any], None]:
        return lambda pair: recorder.note_metrics(phase, pair and {**pair[1], "loss": pair[0]})

    def start_message_api(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(start).bind(*arguments, **options)
        if evaluate := call.arguments.get("evaluate_fn"):
            call.arguments["evaluate_fn"] = _followed(
                evaluate, lambda metrics: recorder.note_metrics(SERVER, metrics)
            )
        listeners = {
            "aggregate_train": lambda result: note_training(*result),
            "aggregate_evaluate": lambda metrics: recorder.note_metrics(EVALUATE, metrics),
        }
        with _attached(call.arguments["self"], "configure_train", listeners, recorder, nodes):
            return start(*call.args, **call.kwargs)

    def fit_older_api(server: Server, *arguments: Any, **options: Any) -> Any:
        listeners = {
            "aggregate_fit": lambda result: note_training(as_array_record(result[0]), result[1]),
            "aggregate_evaluate": note_pair(EVALUATE),
            "evaluate": note_pair(SERVER),
        }
        with _attached(server.strategy, "configure_fit", listeners, recorder, nodes):
            return fit(server, *arguments, **options)

    with (
        patch.object(Strategy, "start", start_message_api),
        patch.object(Server, "fit", fit_older_api),
    ):
        yield


@contextmanager
def _attached(
    strategy: object,
    first_call: str,
    listeners: dict[str, Callable[[Any], None]],
    recorder: Recorder,
    nodes: int,
) -> Iterator[None]:
    """`first_call` is the method with which a round begins."""
    _require_enough_nodes(strategy, nodes)
    recorder.strategy, configure = type(strategy).__name__, getattr(strategy, first_call)

    def begin(*arguments: Any, **options: Any) -> Any:
        recorder.begin_round()
        return configure(*arguments, **options)

    methods = {name: _followed(getattr(strategy, name), then) for name, then in listeners.items()}
    with ExitStack() as stack:
        for name, method in (methods | {first_call: begin}).items():
            stack.enter_context(patch.object(strategy, name, method))
        yield


def _followed(function: Callable[..., Any], then: Callable[[Any], None]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        then(result := function(*arguments, **options))
        return result

    return call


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
