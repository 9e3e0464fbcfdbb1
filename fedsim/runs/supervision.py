"""Seeing a prepared run through in its folder, and saying how it ended, however it does."""

import errno
import logging
import shlex
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from fedsim.errors import InputError, RunError, explain
from fedsim.runs.display import Display
from fedsim.runs.experiment import Experiment
from fedsim.runs.fingerprints import file_checksums
from fedsim.runs.request import Request
from fedsim.runs.result import Result, summarise_run, write_results
from fedsim.runs.server_loop import DivergedError, ServerLoop
from fedsim.runs.stopping import Signals
from fedsim.runs.tensorboard import Board
from fedsim.server.nodes import Nodes
from fedsim.storage.atomic import write_atomically
from fedsim.storage.folder import RunFolder
from fedsim.storage.tensor_files import save_tensors

logger = logging.getLogger(__name__)

_FORBIDDEN = (errno.EROFS, errno.EACCES)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Connection(NamedTuple):
    nodes: Nodes
    description: str
    resume_command: str


def create_run(folder: RunFolder, experiment: Experiment, **more: Any) -> None:
    """`more` goes into the manifest."""
    assembled = experiment.assembled
    manifest = {
        "format": experiment.format,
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
