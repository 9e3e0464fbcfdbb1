"""A job runs or resumes one cell of a sweep."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedsim.core import user_files
from fedsim.core.errors import InputError, RunError, explain, without_advice
from fedsim.core.notices import collected_notices
from fedsim.experiments.run_folder import FINISHED, RunFolder
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.lifecycle import resume_run, start_run
from fedsim.experiments.runs.request import Prepare, Request
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.experiments.sweeps.snapshot import SweepInputs


@dataclass(frozen=True)
class JobOutcome:
    error: str | None = None
    is_refusal: bool = False
    notices: list[str] = field(default_factory=list)
    value: Any = None
    """What the work returned."""


@dataclass(frozen=True)
class Job:
    source: Draft
    request: Request
    folder: Path
    snapshot: SweepInputs
    continuation: dict[str, Any] = field(default_factory=dict)
    """Overrides for a run that has begun: it takes the sweep's files and runtime, not its own."""
    has_budget: bool = False

    @property
    def has_started(self) -> bool:
        return RunFolder(self.folder).manifest.exists()

    @property
    def is_done(self) -> bool:
        return self.has_started and RunFolder(self.folder).status() in FINISHED

    def prepare(self, scenario: Scenario, prepare: Prepare) -> Experiment:
        experiment = self.snapshot.prepare(scenario, prepare)
        if self.has_budget and experiment.coordinator.hides_cohort:
            raise InputError(
                "sweep.budget: this private run keeps its cohorts secret, and so counts no work. "
                "Leave the budget out, and compare by rounds."
            )
        return experiment

    def run(self) -> None:
        request = replace(self.request, prepare=self.prepare)
        with user_files.frozen_in(self.snapshot.folder):
            if self.has_started:
                resume_run(self.folder, replace(request, overrides=self.continuation))
            else:
                start_run(self.source, self.folder, request)


Work = Callable[[Job], object]


def attempt(work: Callable[[], object]) -> JobOutcome:
    with collected_notices() as notices:
        try:
            return JobOutcome(notices=notices, value=work())
        except (InputError, RunError) as error:
            return JobOutcome(without_advice(error), isinstance(error, InputError), notices)
        except Exception as error:
            return JobOutcome(explain(error), notices=notices)
