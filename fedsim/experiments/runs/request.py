"""What a caller asks for, applied to a scenario."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fedsim.core.errors import InputError
from fedsim.core.storage.formats import FORMAT
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.relocation import relocated
from fedsim.experiments.runs.server_loop import Callback
from fedsim.experiments.scenario.draft import Draft, ScenarioSource
from fedsim.experiments.scenario.scenario import Scenario

Prepare = Callable[[Scenario], Experiment]


def _prepare_plainly(scenario: Scenario, prepare: Prepare) -> Experiment:
    return prepare(scenario)


@dataclass(frozen=True)
class Request:
    """What the caller asks for beside the scenario."""

    overrides: dict[str, Any] = field(default_factory=dict)
    live: dict[str, Any] = field(default_factory=dict)
    stop_after: int | None = None
    quiet: bool = False
    callback: Callback | None = None
    curves: bool = True
    """Drawing them takes longer than a small run, and one of many needs none of its own."""
    from_file: frozenset[str] = frozenset()
    """Those of `overrides` whose paths are relative to the scenario's file."""
    in_sweep: bool = False
    format: int = FORMAT
    """Of a new run. One that joins older runs in a sweep takes theirs, to stay comparable."""
    prepare: Callable[[Scenario, Prepare], Experiment] = _prepare_plainly
    """A sweep steps in here, to hold the run to the files and data that the sweep began with."""

    def __post_init__(self) -> None:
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
    draft.from_file = request.from_file
    for key, value in request.overrides.items():
        draft.override(key, value)
    try:
        yield draft
    except InputError as error:
        error.args = draft.locate(error).args
        raise
