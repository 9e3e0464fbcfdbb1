"""`fedsim.sweep`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError
from fedsim.core.options import dotted
from fedsim.core.storage.folders import dated_folder
from fedsim.experiments.reports.api import Report
from fedsim.experiments.reports.study import Study
from fedsim.experiments.runs.callback import Callback, Watcher
from fedsim.experiments.runs.fingerprints import LIVE_KEYS
from fedsim.experiments.runs.request import LiveModel, checked_objects
from fedsim.experiments.runs.trust import Consent
from fedsim.experiments.scenario.draft import Draft, ScenarioSource
from fedsim.experiments.sweeps.live_objects import LiveObjects
from fedsim.experiments.sweeps.sweep import Sweep
from fedsim.federation.strategy import Strategy
from fedsim.training.tasks import Loss


def sweep(
    scenario: ScenarioSource = None,
    *,
    over: Mapping[str, Iterable[Any]] | None = None,
    tune: Mapping[str, Iterable[Any]] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    model: LiveModel | None = None,
    data: Any = None,
    strategy: Strategy | None = None,
    loss: Loss | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> Report:
    """Run a scenario with several settings and seeds, and compare them.

    In `over` and `variants`, the keys `strategy.name`, `model.name`, `data.name` and `model.loss`
    take objects as well as names, as in `over={"strategy.name": [Mine(), "fedavg"]}`.

    Args:
        scenario: A TOML file, a bundled name, or a dict shaped like the file. Default: the demo.
        over: The values to compare, for each dotted key. Every combination is run.
        tune: The values to choose from on the validation samples, for each dotted key.
        variants: Named sets of overrides, which become the rows of the table.
        seeds: How many seeds each setting gets.
        overrides: Dotted keys and their values for all runs, as with `--set`.
        out: The sweep's folder. Finished runs there are kept. Default: a new one under `runs/`.
        model: A module, from whose weights every seed starts, or a function that builds one.
        data: In place of `[data]`, anything that a data function may return.
        strategy: A strategy in place of `[strategy]`.
        loss: A function of (outputs, targets) that returns the batch mean.
        callback: As in `fedsim.run`, for every run. The runs then go one at a time, in this
            process. What it raises ends the sweep, and reaches the caller.
        quiet: Show no progress.
        trust_code: Let a scenario in somebody else's run folder run its code and join its cluster.

    Raises:
        InputError: Something is wrong with the input; nothing was written.
        RunError: Some runs failed. `fedsim.report` shows the others.
    """
    watcher = Watcher.of(callback)
    objects, draft = LiveObjects(), Draft.read(scenario)
    given = checked_objects(model=model, data=data, strategy=strategy, loss=loss)
    changes = dict(overrides or {}) | {LIVE_KEYS[name]: value for name, value in given.items()}
    changes = {key: objects.named(key, value) for key, value in changes.items()}
    for part, grid in (("over", over), ("tune", tune)):
        for key, values in (grid or {}).items():
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise InputError(f"{part}=: {key} needs a list of values, as in [{values!r}].")
            changes[f"sweep.{part}.{key}"] = [objects.named(key, value) for value in values]
    if variants is not None:
        changes["sweep.variants"] = {
            name: dotted({key: objects.named(key, value) for key, value in own.items()})
            for name, own in variants.items()
        }
    changes |= {} if seeds is None else {"sweep.seeds": seeds}
    folder = dated_folder(draft.name) if out is None else Path(out).expanduser()
    with Sweep.planned(draft, changes, folder, objects, Consent(trust_code), watcher) as planned:
        index = planned.run(quiet)
    index.require_no_failures(folder)
    return Report(Study.read(folder))
