"""`fedsim.run` and `fedsim.resume`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsim.experiments.runs.callback import Callback
from fedsim.experiments.runs.fingerprints import object_checksums
from fedsim.experiments.runs.lifecycle import resume_run, start_run
from fedsim.experiments.runs.request import LiveModel, Request, checked_objects
from fedsim.experiments.runs.result import Result
from fedsim.experiments.runs.trust import Consent
from fedsim.experiments.scenario.draft import ScenarioSource
from fedsim.federation.strategy import Strategy
from fedsim.training.tasks import Loss


def run(
    scenario: ScenarioSource = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    stop_after: int | None = None,
    model: LiveModel | None = None,
    data: Any = None,
    strategy: Strategy | None = None,
    loss: Loss | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> Result:
    """Train a federation and write its run folder.

    Args:
        scenario: A TOML file, a bundled name, a dict shaped like the file, or the folder of a
            Flower app. Default: the demo.
        overrides: Dotted keys and their values, as with `--set`.
        out: The run folder, new or empty. Default: a new one under `runs/`.
        stop_after: Stop after this round, ready to be resumed.
        model: A module to use in place of `[model]`, or a function that builds one. Training
            begins from its weights, and does not change it.
        data: In place of `[data]`, anything that a data function may return.
        strategy: A strategy in place of `[strategy]`.
        loss: A function of (outputs, targets) that returns the batch's mean, or its sum.
        callback: Called with each round's metrics. If it returns True, the run stops there.
            It may also take `model`, `folder` and `settings`. What it raises reaches the caller.
        quiet: Show no summary and no progress.
        trust_code: Let a scenario in somebody else's run folder run its code and join its cluster.

    Raises:
        InputError: Something is wrong with the input; nothing was written.
        RunError: The run diverged or failed; its folder holds the rounds that were finished.
    """
    live = checked_objects(model=model, data=data, strategy=strategy, loss=loss)
    request = _request(overrides, live, stop_after, callback, quiet, Consent(trust_code))
    return start_run(scenario, None if out is None else Path(out).expanduser(), request)


def resume(
    folder: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    stop_after: int | None = None,
    model: LiveModel | None = None,
    data: Any = None,
    strategy: Strategy | None = None,
    loss: Loss | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> Result:
    """Continue a run from its checkpoint, to the result that it would have had unbroken.

    Objects that were passed to `run` must be passed again. `overrides` may change `rounds`, the
    runtime, and where the run's files are.

    Somebody else's run needs `trust_code` to run its Python files or join its cluster. If a file
    was edited or an object is another, the run goes on only with `accept_changes`.
    """
    live = checked_objects(model=model, data=data, strategy=strategy, loss=loss)
    consent = Consent(trust_code, accept_changes)
    request = _request(overrides, live, stop_after, callback, quiet, consent)
    return resume_run(Path(folder).expanduser(), request)


def _request(
    overrides: Mapping[str, Any] | None,
    live: dict[str, Any],
    stop_after: int | None,
    callback: Callback | None,
    quiet: bool,
    consent: Consent,
) -> Request:
    return Request(
        overrides=dict(overrides or {}),
        live=live,
        stop_after=stop_after,
        quiet=quiet,
        callback=callback,
        object_checksums=object_checksums(live),
        consent=consent,
    )
