"""Starting and resuming a run: from a draft scenario to a finished folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedsim import user_code
from fedsim.errors import InputError, abridge
from fedsim.options import dotted
from fedsim.runs.experiment import Experiment
from fedsim.runs.fingerprints import changed_files, file_checksums
from fedsim.runs.footprint import require_room_for_state
from fedsim.runs.request import Request, drafted
from fedsim.runs.result import Result
from fedsim.runs.stopping import Signals
from fedsim.runs.supervision import Connection, create_run, serve_run
from fedsim.scenario.draft import ScenarioSource
from fedsim.scenario.scenario import check_scenario
from fedsim.server.workers import Workers
from fedsim.storage.folder import RunFolder
from fedsim.storage.tensor_files import load_tensors
from fedsim.training_process import training_process

logger = logging.getLogger(__name__)

_CHANGEABLE_AT_RESUME = ("rounds.", "data.path.", "runtime.")


def start_run(source: ScenarioSource, out: Path | None, request: Request) -> Result:
    signals = Signals()
    with signals.handled(), training_process(), drafted(source, request) as draft:
        scenario = check_scenario(draft, request.live)
        if scenario.sweep.compares:
            logger.warning("This is one run. `fedsim sweep` runs the scenario's whole comparison.")
        RunFolder.new(out, scenario.name)  # refuse a taken folder before any long work
        experiment = Experiment.prepare(scenario, format=request.format)
        return run_prepared(experiment, out, request, signals)


def run_prepared(
    experiment: Experiment, out: Path | None, request: Request, signals: Signals
) -> Result:
    federation, scenario = experiment.coordinator.federation, experiment.scenario
    require_room_for_state(scenario, federation, experiment.setup, out or Path("runs"))
    with _workers(experiment) as workers:
        folder = RunFolder.new(out, scenario.name)
        with folder.locked():
            with signals.deferred():
                folder.require_empty()  # again, now that no other run can take it
                create_run(folder, experiment)
            return serve_run(experiment, workers, folder, request, signals)


def resume_run(path: Path, request: Request) -> Result:
    folder, signals = RunFolder.existing(path), Signals()
    if "devices" in folder.read_json(folder.manifest):
        raise InputError(f"{path} ran on devices. Continue it with `fedsim deploy resume`.")
    for key in request.overrides:
        if not f"{key}.".startswith(_CHANGEABLE_AT_RESUME):
            raise InputError(
                f"{key}: a run that has begun can change only rounds, data.path and runtime. "
                f"For other settings start a new run from {folder.scenario}."
            )
    stored = folder.read_scenario()
    user_code.announce(stored)
    if address := (dotted(stored) | request.overrides).get("runtime.address"):
        logger.warning("Joining the Ray cluster at %s.", address)
    with (
        signals.handled(),
        training_process(),
        folder.locked(),
        drafted(folder.scenario, request) as draft,
    ):
        manifest = folder.read_json(folder.manifest)
        with folder.reading():
            draft.name, checksum = manifest["name"], manifest["data_checksum"]
        start = load_tensors(folder.start, "Restore it from a copy, or start a new run.")
        scenario = check_scenario(draft, request.live)
        experiment = Experiment.prepare(scenario, start, format=folder.format())
        if experiment.data_checksum != checksum:
            raise InputError(
                f"The data, or its split, is not what the run in {path} began with. Put the old "
                "data back (--set data.path=... if it has moved), or start a new run."
            )
        if changed := changed_files(manifest, experiment.scenario.document):
            logger.warning("Going on, though %s changed since the run began.", abridge(changed))
            checksums = file_checksums(experiment.scenario.document)
            folder.write_json(folder.manifest, manifest | {"file_checksums": checksums})
        with _workers(experiment) as workers:
            return serve_run(experiment, workers, folder, request, signals)


@contextmanager
def _workers(experiment: Experiment) -> Iterator[Connection]:
    runtime = experiment.scenario.runtime
    with runtime.grid(experiment.setup, experiment.blueprint) as grid:
        yield Connection(Workers(grid), runtime.describe(grid), "fedsim resume")
