"""Starting and resuming a run: from a draft scenario to a finished folder."""

import errno
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fedsim import user_code
from fedsim.errors import InputError, RunError, abridge, explain
from fedsim.options import dotted
from fedsim.runs.display import Display
from fedsim.runs.experiment import Experiment
from fedsim.runs.fingerprints import changed_files, file_checksums
from fedsim.runs.footprint import require_room_for_state
from fedsim.runs.result import Result, summarise_run, write_results
from fedsim.runs.server_loop import Callback, DivergedError, ServerLoop
from fedsim.runs.stopping import Signals
from fedsim.runs.tensorboard import Board
from fedsim.scenario.draft import Draft, ScenarioSource
from fedsim.scenario.scenario import check_scenario
from fedsim.server.nodes import Nodes
from fedsim.server.workers import Workers
from fedsim.storage.atomic import write_atomically
from fedsim.storage.folder import FORMAT, RunFolder
from fedsim.storage.tensor_files import load_tensors, save_tensors
from fedsim.training_process import training_process

logger = logging.getLogger(__name__)

_FORBIDDEN = (errno.EROFS, errno.EACCES)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CHANGEABLE_AT_RESUME = ("rounds.", "data.path.", "runtime.")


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

    def __post_init__(self) -> None:
        if self.stop_after is not None and self.stop_after < 1:
            raise InputError(
                f"--stop-after {self.stop_after}: rounds count from 1. Give 1 or more."
            )


class Connection(NamedTuple):
    nodes: Nodes
    description: str
    resume_command: str


def start_run(source: ScenarioSource, out: Path | None, request: Request) -> Result:
    signals = Signals()
    with signals.handled(), training_process(), drafted(source, request) as draft:
        scenario = check_scenario(draft, request.live)
        if scenario.sweep.compares:
            logger.warning("This is one run. `fedsim sweep` runs the scenario's whole comparison.")
        RunFolder.new(out, scenario.name)  # refuse a taken folder before any long work
        return run_prepared(Experiment.prepare(scenario), out, request, signals)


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
        experiment = Experiment.prepare(check_scenario(draft, request.live), start)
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


@contextmanager
def drafted(source: ScenarioSource, request: Request) -> Iterator[Draft]:
    """The overridden draft. A mistake found inside this block is given its file and line."""
    draft = Draft.read(source)
    draft.from_file = request.from_file
    for key, value in request.overrides.items():
        draft.override(key, value)
    try:
        yield draft
    except InputError as error:
        error.args = draft.locate(error).args
        raise


def create_run(folder: RunFolder, experiment: Experiment, **more: Any) -> None:
    """`more` goes into the manifest."""
    assembled = experiment.assembled
    manifest = {
        "format": FORMAT,
        "name": experiment.scenario.name,
        "data_checksum": experiment.data_checksum,
        "file_checksums": file_checksums(experiment.scenario.document),
        "data": experiment.spec.model_dump(mode="json"),
    }
    try:
        folder.write_scenario(experiment.scenario.document)
        save_tensors(folder.start, assembled.state_dict(assembled.model.module))
        if words := experiment.spec.vocabulary[1:]:
            write_atomically(folder.vocabulary, "\n".join(words) + "\n")
        folder.write_json(folder.manifest, manifest | more)
    except OSError as error:
        folder.clear()
        raise InputError(_cannot_write(folder, error)) from error


def _cannot_write(folder: RunFolder, error: OSError) -> str:
    remedy = "Make it writable." if error.errno in _FORBIDDEN else "Make room on its disk."
    return f"Cannot write to {folder.path}: {error.strerror}. {remedy}"


def serve_run(
    experiment: Experiment,
    connection: Connection,
    folder: RunFolder,
    request: Request,
    signals: Signals,
) -> Result:
    rounds = experiment.scenario.rounds
    display = Display(rounds, request.quiet)
    board = Board(folder.tensorboard) if experiment.scenario.runtime.tensorboard else None
    callbacks = [callback for callback in (board, request.callback) if callback is not None]
    loop = ServerLoop(experiment, folder, display, signals, callbacks)
    if loop.state.round > rounds:
        raise InputError(f"rounds: the run has already had {loop.state.round}. Give at least that.")
    if len(folder.read_metrics()) < loop.state.round:
        raise InputError(
            f"{folder.metrics} lacks rounds that the checkpoint has. Restore it, or delete "
            "checkpoint.safetensors and the run will replay from round 1."
        )
    how_to_resume = f"Continue with: {connection.resume_command} {shlex.quote(str(folder.path))}"

    def finish(status: str) -> Result:
        with signals.deferred():
            return write_results(
                status, experiment, loop.state, loop.ledger, folder, request.curves
            )

    try:
        folder.write_scenario(experiment.scenario.document)
        rows = folder.read_metrics()[: loop.state.round]
        folder.write_json(folder.summary, summarise_run("running", loop.state.round, rows))
        with display, board or nullcontext():
            loop.run(
                connection.nodes, connection.description, min(request.stop_after or rounds, rounds)
            )
        result = finish("completed" if loop.state.round == rounds else "stopped")
    except KeyboardInterrupt:
        with suppress(OSError):
            finish("completed" if loop.state.round == rounds else "stopped")
        logger.warning("Stopped after round %d. %s", loop.state.round, how_to_resume)
        raise
    except DivergedError:
        with suppress(OSError):
            finish("diverged")
        raise
    except Exception as error:
        with suppress(OSError):
            finish("failed")
        cause = str(error).rstrip() if isinstance(error, InputError | RunError) else explain(error)
        if isinstance(error, OSError) and error.errno in (*_FORBIDDEN, *_NO_ROOM):
            cause = _cannot_write(folder, error)
        raise RunError(
            f"{cause}\nThe run failed after round {loop.state.round}. {how_to_resume}"
        ) from error
    if loop.state.round < rounds:
        logger.warning("Stopped after round %d. %s", loop.state.round, how_to_resume)
    return result
