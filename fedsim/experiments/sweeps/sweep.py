"""Planning and running a sweep. Run again, it does only what is missing."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedsim.core import user_files
from fedsim.core.errors import InputError
from fedsim.core.notices import collected_notices
from fedsim.core.options import dotted
from fedsim.core.progress import Bar, announce
from fedsim.core.storage.disk_space import scratch_folder, writing_to, writing_to_scratch
from fedsim.core.storage.folders import LOCK, locked, require_empty
from fedsim.core.storage.formats import FORMAT
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.callback import Watcher
from fedsim.experiments.runs.display import scores_in_a_line
from fedsim.experiments.runs.fingerprints import named_paths
from fedsim.experiments.runs.request import Request, drafted
from fedsim.experiments.runs.signals import Signals
from fedsim.experiments.runs.trust import NO_CONSENT, Consent
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import Scenario, check_scenario
from fedsim.experiments.sweeps import index
from fedsim.experiments.sweeps.cells import Cell, cells_of
from fedsim.experiments.sweeps.cluster import on_cluster
from fedsim.experiments.sweeps.existing_runs import ExistingRuns
from fedsim.experiments.sweeps.in_turn import in_turn
from fedsim.experiments.sweeps.index import Entry, Index
from fedsim.experiments.sweeps.jobs import Job, JobOutcome
from fedsim.experiments.sweeps.live_objects import LiveObjects
from fedsim.experiments.sweeps.local import can_be_sent, in_processes
from fedsim.experiments.sweeps.notices import Notices
from fedsim.experiments.sweeps.requirements import require_comparable, require_validation
from fedsim.experiments.sweeps.snapshot import SweepInputs
from fedsim.runtimes.ray.runtime import RayRuntime
from fedsim.training.process import allocated_cpus

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    source: Draft
    base: Scenario
    overrides: dict[str, Any]
    cells: list[Cell]
    folder: Path
    snapshot: SweepInputs
    objects: LiveObjects
    consent: Consent
    watcher: Watcher | None
    _jobs: list[Job] = field(default_factory=list)
    _existing: ExistingRuns = field(default_factory=ExistingRuns)
    _notices: Notices = field(default_factory=Notices)

    @classmethod
    @contextmanager
    def planned(
        cls,
        source: str | Draft,
        overrides: dict[str, Any],
        out: Path | None,
        objects: LiveObjects | None = None,
        consent: Consent = NO_CONSENT,
        watcher: Watcher | None = None,
    ) -> Iterator["Sweep"]:
        """Check every cell's scenario, and that `out` holds no other runs under their names.

        The scenario and its files stay as they are now, until the block ends.
        """
        draft, objects = Draft.read(source), objects or LiveObjects()
        with scratch_folder() as scratch:
            with (
                collected_notices() as notices,
                writing_to_scratch(),
                user_files.frozen_in(scratch),
            ):
                base = _check(draft, Request(overrides, objects.of(overrides), consent=consent))
                folder = out or Path("runs") / base.name
                if not (folder / index.NAME).exists():
                    require_empty(folder)
                cells, snapshot = cells_of(base.sweep, base.seed), SweepInputs(scratch)
                sweep = cls(
                    source=draft,
                    base=base,
                    overrides=overrides,
                    cells=cells,
                    folder=folder,
                    snapshot=snapshot,
                    objects=objects,
                    consent=consent,
                    watcher=watcher,
                )
                sweep._check_cells()
            sweep._notices.log(notices)
            yield sweep

    def run(self, quiet: bool = False) -> Index:
        """A cell that fails does not stop the rest. If every one is refused, so is the sweep."""
        jobs = self._jobs
        missing = [job for job in jobs if not job.is_done]
        outcomes: dict[str, JobOutcome] = {}
        with (
            Signals().handled(),
            locked(self.folder),
            writing_to(self.folder),
            _progress(len(jobs), len(jobs) - len(missing), quiet) as advance,
        ):
            self._index({}).write(self.folder)
            self._existing.archive_outdated()
            self._warn_of_other_runs(jobs)
            if (done := len(jobs) - len(missing)) and not quiet:
                announce(f"{done} of the {len(jobs)} runs are done already.")
            for number, (job, outcome) in enumerate(self._run_jobs(missing), start=done + 1):
                if self.watcher is not None and self.watcher.raised is not None:
                    self._index(outcomes).write(self.folder)
                    raise self.watcher.raised
                outcomes[job.folder.name] = outcome
                if not outcome.is_refusal:
                    self._notices.log(outcome.notices)
                    advance(number, f"{job.folder.name}: {_in_a_line(job, outcome)}")
            finished = self._index(outcomes)
            finished.write(self.folder)
        refusals = [outcome.error for outcome in outcomes.values() if outcome.is_refusal]
        if len(refusals) == len(jobs):
            self._remove_if_empty()
            raise InputError(refusals[0])
        return finished

    def _run_jobs(self, jobs: list[Job]) -> Iterator[tuple[Job, JobOutcome]]:
        runtime, cpus = self.base.runtime, allocated_cpus()
        if not jobs:
            return iter(())
        if self._is_on_cluster:
            assert isinstance(runtime, RayRuntime)
            return on_cluster(jobs, runtime, len(self.cells))
        alone = self.base.document["runtime"]["kind"] != "local" or self._varies_the_runtime
        most = runtime.workers or (cpus if runtime.device_here().type == "cpu" else 1)
        # Count all cells, not the missing ones, since the number of threads decides the rounding.
        workers = 1 if alone or self.watcher else min(most, len(self.cells))
        if workers == 1 or not can_be_sent(self.objects):
            return in_turn(jobs, Job.run)
        return in_processes(jobs, Job.run, workers, max(1, cpus // workers))

    @property
    def _varies_the_runtime(self) -> bool:
        settings = self.base.sweep
        keys = {*settings.over, *(key for own in settings.variants.values() for key in own)}
        return bool(keys & {"runtime.kind", "runtime.workers", "runtime.address"})

    @property
    def _is_on_cluster(self) -> bool:
        """A callback must run where its caller is, so then each run in turn gets the cluster."""
        is_here = self._varies_the_runtime or self.watcher is not None
        return isinstance(self.base.runtime, RayRuntime) and not is_here

    def _job(self, cell: Cell) -> Job:
        own = {k: v for k, v in self.overrides.items() if not k.startswith("sweep.")}
        own |= {"runtime.kind": "local", "runtime.address": None} if self._is_on_cluster else {}
        varied = cell.overrides(self.base.sweep)
        typed = [key for key in self.overrides if key.startswith("sweep.")]
        from_file = frozenset(k for k in varied if not any(t.endswith(f".{k}") for t in typed))
        request = Request(
            {"sweep": None} | own | varied,
            self.objects.of(own | varied),
            quiet=True,
            callback=self.watcher,
            curves=False,
            in_sweep=True,
            from_file=from_file,
            object_checksums=self.objects.checksums(own | varied),
            consent=self.consent,
        )
        folder, has_budget = self.folder / cell.folder_name, self.base.sweep.budget is not None
        return Job(self.source, request, folder, self.snapshot, has_budget=has_budget)

    def _check_cells(self) -> None:
        self._notices.add_base(self.base)
        new_runs: list[tuple[Job, Scenario]] = []
        for cell in self.cells:
            job = self._job(cell)
            try:
                scenario = _check(self.source, job.request)
            except InputError as error:
                raise InputError(f"{error} (In the run {cell.folder_name}.)") from error
            if cell.tuned:
                require_validation(scenario)
            require_comparable(self.base.sweep, scenario)
            values = dotted(scenario.document)
            paths = {key: values[key] for key in named_paths(scenario.document)}
            job = replace(job, continuation=paths | {"runtime": scenario.document["runtime"]})
            if job.has_started:
                self._existing.require_same(job, scenario)
            else:
                new_runs.append((job, scenario))
            self._notices.add_run(scenario)
            self.snapshot.add_files(scenario.document)
            self._jobs.append(job)
        for job, scenario in new_runs:
            self._existing.require_comparable(job, scenario)
        self.objects.require_used([job.request.overrides for job in self._jobs])

    def _index(self, outcomes: dict[str, JobOutcome]) -> Index:
        entries = [
            Entry(
                **dict(cell),
                folder=cell.folder_name,
                error=outcome.error,
                refused=outcome.is_refusal or None,
            )
            for cell in self.cells
            for outcome in [outcomes.get(cell.folder_name, JobOutcome())]
        ]
        return Index(format=FORMAT, name=self.base.name, settings=self.base.sweep, cells=entries)

    def _warn_of_other_runs(self, jobs: list[Job]) -> None:
        present = {path.parent for path in self.folder.glob("*/run.json")}
        if others := len(present - {job.folder for job in jobs}):
            logger.warning(
                "%s also holds %d runs that this sweep does not ask for. They are kept, and left "
                "out of its table and report.",
                *(self.folder, others),
            )

    def _remove_if_empty(self) -> None:
        entries = list(self.folder.iterdir())
        if {entry.name for entry in entries} <= {index.NAME, LOCK}:
            for entry in entries:
                entry.unlink()


@contextmanager
def _progress(runs: int, done: int, quiet: bool) -> Iterator[Callable[[int, str], None]]:
    """Gives what to call after each run: a bar where one can be shown, and else a line of log."""
    if quiet:
        yield lambda *_: None
    elif (bar := Bar.of("run", runs)) is None:
        yield lambda number, text: announce(f"{number}/{runs}  {text}")
    else:
        with closing(bar):
            bar.update(done)
            yield bar.update


def _in_a_line(job: Job, outcome: JobOutcome) -> str:
    """How a run ended, and its scores."""
    folder = RunFolder(job.folder)
    if outcome.error is not None and not job.is_done:
        return "failed"
    if (status := folder.status()) == "diverged":
        return status
    return f"{status}  {scores_in_a_line(folder.read_summary())}".rstrip()


def _check(source: Draft, request: Request) -> Scenario:
    with drafted(source, request) as draft:
        return check_scenario(draft, request.live)
