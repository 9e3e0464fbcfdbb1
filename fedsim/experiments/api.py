"""`fedsim.run` and `fedsim.resume`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fedsim.core.errors import InputError
from fedsim.experiments.runs.lifecycle import resume_run, start_run
from fedsim.experiments.runs.request import Request
from fedsim.experiments.runs.result import Result
from fedsim.experiments.runs.server_loop import Callback
from fedsim.experiments.scenario.draft import ScenarioSource
from fedsim.federation.strategy import Strategy
from fedsim.training.tasks import Loss


def run(
    scenario: ScenarioSource = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    stop_after: int | None = None,
    model: nn.Module | None = None,
    data: Any = None,
    strategy: Strategy | None = None,
    loss: Loss | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
) -> Result:
    """Train a federation and write its run folder.

    Args:
        scenario: A TOML file, a bundled name, or a dict shaped like the file. Default: the demo.
        overrides: Dotted keys and their values, as with `--set`.
        out: The run folder, new or empty. Default: a new one under `runs/`.
        stop_after: Stop after this round, ready to be resumed.
        model: A module to use in place of `[model]`. Its weights are the start; it is not changed.
        data: In place of `[data]`, anything that a data function may return.
        strategy: A strategy in place of `[strategy]`.
        loss: A function of (outputs, targets) that returns the batch mean.
        callback: Called with each round's metrics. If it returns True, the run stops there.
        quiet: Show no summary and no progress.

    Raises:
        InputError: Something is wrong with the input; nothing was written.
        RunError: The run diverged or failed; its folder holds the rounds that were finished.
    """
    live = _checked_objects(callback, model=model, data=data, strategy=strategy, loss=loss)
    folder = None if out is None else Path(out).expanduser()
    return start_run(
        scenario, folder, Request(dict(overrides or {}), live, stop_after, quiet, callback)
    )


def resume(
    folder: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    stop_after: int | None = None,
    model: nn.Module | None = None,
    data: Any = None,
    strategy: Strategy | None = None,
    loss: Loss | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
) -> Result:
    """Continue a run from its checkpoint, to the result that it would have had unbroken.

    Objects that were passed to `run` must be passed again. `overrides` may change `rounds`, the
    runtime, and where the run's files are.
    """
    live = _checked_objects(callback, model=model, data=data, strategy=strategy, loss=loss)
    request = Request(dict(overrides or {}), live, stop_after, quiet, callback)
    return resume_run(Path(folder).expanduser(), request)


def _checked_objects(callback: object, **objects: Any) -> dict[str, Any]:
    given = {name: value for name, value in objects.items() if value is not None}
    for name, value in given.items():
        if isinstance(value, str):
            key = "model.loss" if name == "loss" else f"{name}.name"
            raise InputError(
                f"{name}= takes an object. For a name, use overrides={{{key!r}: {value!r}}}."
            )
    for name, kind in (("model", nn.Module), ("strategy", Strategy)):
        if name in given and not isinstance(given[name], kind):
            raise InputError(f"{name}= takes an instance of {kind.__name__}, not {given[name]!r}.")
    if callback is not None and not callable(callback):
        raise InputError(f"callback= takes a function of a round's metrics, not {callback!r}.")
    return given
