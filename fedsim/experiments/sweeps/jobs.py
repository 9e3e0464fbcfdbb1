"""A job runs or resumes one cell of a sweep."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedsim.core import user_files
from fedsim.core.errors import InputError, RunError, explain, without_advice
from fedsim.core.notices import collected_notices
from fedsim.experiments.run_folder import FINISHED, RunFolder
from fedsim.experiments.runs.lifecycle import resume_run, start_run
from fedsim.experiments.runs.request import Request
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.sweeps.snapshot import Snapshot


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
    snapshot: Snapshot
    paths: dict[str, str] = field(default_factory=dict)
    """The keys of its scenario that name files, in case those have moved since it began."""

    @property
    def has_started(self) -> bool:
        return RunFolder(self.folder).manifest.exists()

    @property
    def is_done(self) -> bool:
        return self.has_started and RunFolder(self.folder).status() in FINISHED

    def run(self) -> None:
        request = replace(self.request, prepare=self.snapshot.prepare)
        with user_files.frozen_in(self.snapshot.folder):
            if self.has_started:
                runtime = {k: v for k, v in request.overrides.items() if k.startswith("runtime.")}
                resume_run(self.folder, replace(request, overrides=runtime | self.paths))
            else:
                start_run(self.source, self.folder, request)


def attempt(work: Callable[[], object]) -> JobOutcome:
    with collected_notices() as notices:
        try:
            return JobOutcome(notices=notices, value=work())
        except (InputError, RunError) as error:
            return JobOutcome(without_advice(error), isinstance(error, InputError), notices)
        except Exception as error:
            return JobOutcome(explain(error), notices=notices)
