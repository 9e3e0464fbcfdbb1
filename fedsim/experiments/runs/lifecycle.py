"""Starting and resuming a run: from a draft scenario to a finished folder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedsim.core import user_code
from fedsim.core.errors import InputError
from fedsim.core.options import dotted
from fedsim.core.storage.disk_space import writing_to_scratch
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.changes import changes_in, refuse_to_resume
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.fingerprints import Fingerprints, named_paths
from fedsim.experiments.runs.footprint import require_room_for_state
from fedsim.experiments.runs.manifest import create_run, with_changes
from fedsim.experiments.runs.migrations import is_of_earlier_release
from fedsim.experiments.runs.private_runs import stored_key
from fedsim.experiments.runs.request import Request, drafted
from fedsim.experiments.runs.result import Result
from fedsim.experiments.runs.signals import Signals
from fedsim.experiments.runs.stored_run import StoredRun, open_run
from fedsim.experiments.runs.supervision import StartedNodes, serve_run
from fedsim.experiments.runs.trust import Consent
from fedsim.experiments.scenario.draft import FLOWER_APP, Draft, ScenarioSource
from fedsim.experiments.scenario.scenario import Scenario, check_scenario
from fedsim.experiments.scenario.unused import unused_option_notices
from fedsim.federation.stages.privacy.ledger import charged_noise
from fedsim.runtimes.workers import Workers
from fedsim.training.process import training_process

logger = logging.getLogger(__name__)

_CHANGEABLE_AT_RESUME = ("rounds.", "data.path.", "runtime.")
_READ_OTHERWISE = (
    " If the files are unchanged, the release that began the run read them differently, and "
    "--accept-changes goes on with them as they are read today."
)


def start_run(source: ScenarioSource | Draft, out: Path | None, request: Request) -> Result:
    signals = Signals()
    with signals.handled(), training_process(), drafted(source, request) as draft:
        if FLOWER_APP in draft.values:
            from fedsim.experiments.flower_apps.run import run_app  # it loads Flower's servers

            return run_app(draft, out, request)
        scenario = check_scenario(draft, request.live)
        if not request.in_sweep:
            mention_what_only_a_sweep_uses(scenario)
        RunFolder.new(out, scenario.name)  # refuse a taken folder before any long work
        experiment = request.prepare(scenario, Experiment.prepare)
        return run_prepared(experiment, out, request, signals)


def mention_what_only_a_sweep_uses(scenario: Scenario) -> None:
    sweep, reason = scenario.sweep, "only `fedsim sweep` uses it"
    notices = {}
    if sweep.compares:
        logger.warning("This is one run. `fedsim sweep` runs the scenario's whole comparison.")
    else:
        notices = unused_option_notices(
            "sweep.", sweep, dict.fromkeys(sweep.option_names(), reason)
        )
    if scenario.document["runtime"]["kind"] == "local":
        reasons = {"workers": 'a single run with runtime.kind = "local" is one process'}
        notices |= unused_option_notices("runtime.", scenario.runtime, reasons)
    for notice in notices.values():
        logger.warning("%s", notice)


def run_prepared(
    experiment: Experiment, out: Path | None, request: Request, signals: Signals
) -> Result:
    experiment = _with_objects(experiment, request)
    federation, scenario = experiment.plan.federation, experiment.scenario
    require_room_for_state(scenario, federation, experiment.setup, out or Path("runs"))
    with _workers(experiment) as workers:
        folder = RunFolder.new(out, scenario.name)
        with folder.locked():
            with signals.deferred():
                folder.require_empty()  # again, now that no other run can take it
                create_run(folder, experiment)
            return serve_run(experiment, workers, folder, request, signals)


def resume_run(path: Path, request: Request) -> Result:
    run, signals = open_run(path), Signals()
    if "devices" in run.manifest:
        raise InputError(f"{path} ran on devices. Continue it with `fedsim deploy resume`.")
    folder, stored = run.folder, run.document
    paths, values = named_paths(stored), dotted(stored)
    for key, value in request.overrides.items():
        has_moved = key in paths and _object_of(value) == _object_of(values[key])
        if not (has_moved or f"{key}.".startswith(_CHANGEABLE_AT_RESUME)):
            raise InputError(
                f"{key}: a run that has begun can change only rounds, runtime and where its files "
                f"are. For other settings start a new run from {folder.scenario}."
            )
    for key, file in paths.items():
        is_lost = user_code.is_reference(values[key]) and not file.exists()
        if is_lost and key not in request.overrides:
            raise InputError(
                f"{key}: there is no file {file}. Say where it is now, with "
                f"--set {key}=FILE.py{_object_of(values[key])}."
            )
    with (
        signals.handled(),
        training_process(),
        folder.locked(),
        drafted(folder.scenario, request) as draft,
    ):
        with folder.reading():
            draft.name = run.manifest["name"]
        beginning = run.beginning()
        run.restore_defaults(draft)
        scenario = check_scenario(draft, request.live)
        files = Fingerprints.of(scenario.document)
        fingerprints = files.with_objects(request.object_checksums, scenario.document)
        changed = changes_in(folder, scenario, fingerprints)
        if changed and not request.consent.accept_changes:
            raise refuse_to_resume(changed)
        # The same noise on other values would cancel, so a replay that may differ gets a new key.
        is_rescheduled = scenario.client.lr_schedule != "constant"
        is_rescheduled &= scenario.rounds != stored["rounds"]
        noise_key = None if changed or is_rescheduled else stored_key(folder)
        if scenario.rounds == stored["rounds"] and not changed:
            beginning = replace(beginning, noise_multiplier=charged_noise(folder.ledger))
        prepare = partial(Experiment.prepare, beginning=beginning, noise_key=noise_key)
        experiment = replace(request.prepare(scenario, prepare), fingerprints=fingerprints)
        if not run.began_with(scenario, lambda: experiment.data_checksum):
            _accept_data_as_read_today(run, experiment, request.consent)
        with _workers(experiment) as workers:
            return serve_run(experiment, workers, folder, request, signals)


def _accept_data_as_read_today(run: StoredRun, experiment: Experiment, consent: Consent) -> None:
    """Only for a run of an earlier release, whose readers may have made other samples of a file."""
    is_old = is_of_earlier_release(run.manifest)
    if not (is_old and consent.accept_changes):
        raise InputError(
            f"The data, or its split, is not what the run in {run.folder.path} began with. Put the "
            "old data back (--set data.path=... if it has moved), or start a new run."
            + _READ_OTHERWISE
            * is_old
        )
    manifest = run.manifest | {"data_checksum": experiment.data_checksum}
    rounds = len(run.folder.read_metrics())
    run.folder.write_json(run.folder.manifest, with_changes(manifest, ["the data"], rounds))


def _with_objects(experiment: Experiment, request: Request) -> Experiment:
    document = experiment.scenario.document
    fingerprints = experiment.fingerprints.with_objects(request.object_checksums, document)
    return replace(experiment, fingerprints=fingerprints)


def _object_of(value: object) -> str | None:
    """The ":name" of a reference, and nothing of a plain path."""
    if value is None:
        return None
    return f":{str(value).rpartition(':')[2]}" if user_code.is_reference(value) else ""


@contextmanager
def _workers(experiment: Experiment) -> Iterator[StartedNodes]:
    runtime = experiment.scenario.runtime
    with ExitStack() as stack:
        with writing_to_scratch():
            grid = stack.enter_context(runtime.grid(experiment.setup, experiment.blueprint))
        yield StartedNodes(Workers(grid), runtime.describe(grid), "fedsim resume")
