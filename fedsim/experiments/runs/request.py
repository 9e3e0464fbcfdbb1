"""What a caller asks for, applied to a scenario."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fedsim.core.errors import InputError
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.callback import Callback, Watcher
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.fingerprints import LIVE_KEYS
from fedsim.experiments.runs.relocation import relocated
from fedsim.experiments.runs.trust import NO_CONSENT, Consent, require_trust
from fedsim.experiments.scenario.draft import Draft, ScenarioSource
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.strategy import Strategy

Prepare = Callable[[Scenario], Experiment]
LiveModel = nn.Module | Callable[..., nn.Module]


def checked_objects(**objects: Any) -> dict[str, Any]:
    """Those that are given."""
    given = {name: value for name, value in objects.items() if value is not None}
    for name, value in given.items():
        if isinstance(value, str):
            raise InputError(
                f"{name}= takes an object. For a name, use "
                f"overrides={{{LIVE_KEYS[name]!r}: {value!r}}}."
            )
    if "model" in given and not callable(given["model"]):
        raise InputError(
            "model= takes an instance of Module, or a function that builds one, not "
            f"{given['model']!r}."
        )
    if "strategy" in given and not isinstance(given["strategy"], Strategy):
        raise InputError(f"strategy= takes an instance of Strategy, not {given['strategy']!r}.")
    return given


def _prepare_plainly(scenario: Scenario, prepare: Prepare) -> Experiment:
    return prepare(scenario)


@dataclass(frozen=True)
class Request:
    """What the caller asks for beside the scenario."""

    overrides: dict[str, Any] = field(default_factory=dict)
    live: dict[str, Any] = field(default_factory=dict)
    stop_after: int | None = None
    quiet: bool = False
    callback: Callback | Watcher | None = None
    """A sweep gives all its runs one watcher, from which it learns what was raised."""
    curves: bool = True
    """Drawing them takes longer than a small run, and one of many needs none of its own."""
    from_file: frozenset[str] = frozenset()
    """Those of `overrides` whose paths are relative to the scenario's file."""
    in_sweep: bool = False
    prepare: Callable[[Scenario, Prepare], Experiment] = _prepare_plainly
    """A sweep steps in here, to hold the run to the files and data that the sweep began with."""
    object_checksums: dict[str, str] = field(default_factory=dict)
    """Of the objects in `live`, taken before any of them was used or copied."""
    consent: Consent = NO_CONSENT

    def __post_init__(self) -> None:
        Watcher.of(self.callback)  # which refuses one that cannot be called
        if self.stop_after is not None and self.stop_after < 1:
            raise InputError(
                f"--stop-after {self.stop_after}: rounds count from 1. Give 1 or more."
            )


@contextmanager
def drafted(source: ScenarioSource | Draft, request: Request) -> Iterator[Draft]:
    """The overridden draft. A mistake found inside this block is given its file and line."""
    draft = Draft.read(source)
    if draft.file is not None:
        run = RunFolder(draft.file.parent)
        if draft.file == run.scenario and run.manifest.is_file():
            draft.values = relocated(draft.values, run)
    stored = copy.deepcopy(draft.values)
    draft.from_file = request.from_file
    for key, value in request.overrides.items():
        draft.override(key, value)
    require_trust(stored, draft, request.consent, [LIVE_KEYS[name] for name in request.live])
    try:
        yield draft
    except InputError as error:
        error.args = draft.locate(error).args
        raise


def trust_scenario(source: ScenarioSource) -> None:
    """Approve the code of a scenario, in case it is a run folder's."""
    with drafted(source, Request(consent=Consent(trust_code=True))):
        pass
