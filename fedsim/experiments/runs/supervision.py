"""Seeing a prepared run through in its folder, and saying how it ended, however it does."""

import logging
import shlex
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from fedsim.core.errors import InputError, RunError, abridge, explain
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.disk_space import UNWRITABLE, cannot_write
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.display import Display
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.loss_growth import mention_divergence
from fedsim.experiments.runs.relocation import relative_paths
from fedsim.experiments.runs.request import Request
from fedsim.experiments.runs.result import Result, summarise_run, write_results
from fedsim.experiments.runs.server_loop import DivergedError, ServerLoop
from fedsim.experiments.runs.signals import Signals
from fedsim.experiments.runs.tensorboard import Board
from fedsim.federation.server.nodes import Nodes

logger = logging.getLogger(__name__)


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
        **vars(experiment.fingerprints),
        "relative_paths": relative_paths(experiment.scenario.document, folder.path),
        "data": experiment.spec.model_dump(mode="json"),
    }
    if assembled.frozen_checksum is not None:
        source = assembled.origin or experiment.scenario.document["model"]["name"]
        manifest["frozen"] = {"source": source, "sha256": assembled.frozen_checksum}
    if experiment.setup.sharing.keeps:
        kept = experiment.setup.sharing.kept
        manifest["kept"] = [*kept.parameters.names, *kept.buffer_names]
    if (preprocess := assembled.model.task.call.preprocess) is not None:
        manifest["preprocessing"] = str(preprocess)
    try:
        folder.write_scenario(experiment.scenario.document)
        save_tensors(folder.start, assembled.start())
        if words := experiment.spec.vocabulary[1:]:
            write_atomically(folder.vocabulary, "\n".join(words) + "\n")
        folder.write_json(folder.manifest, manifest | more)
    except OSError as error:
        folder.clear()
        raise InputError(cannot_write(folder.path, error)) from error


def _record_files(folder: RunFolder, experiment: Experiment, round: int) -> None:
    """Keep run.json and scenario.toml up with files that have moved or changed."""
    stored, document = folder.read_json(folder.manifest), experiment.scenario.document
    with folder.reading():
        ways = stored.get("relative_paths", {}) | relative_paths(document, folder.path)
        manifest = stored | {"relative_paths": ways}
        if changed := experiment.fingerprints.changed_since(stored, document):
            logger.warning("Going on, though %s changed since the run began.", abridge(changed))
            changes = [*stored.get("changes", []), {"after_round": round, "files": changed}]
            manifest |= vars(experiment.fingerprints) | {"changes": changes}
    if manifest != stored:
        folder.write_json(folder.manifest, manifest)
    folder.write_scenario(document)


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
            return write_results(status, experiment, loop.state, folder, request.curves)

    try:
        _record_files(folder, experiment, loop.state.round)
        rows = folder.read_metrics()[: loop.state.round]
        folder.write_json(folder.summary, summarise_run("running", loop.state.round, rows))
        with display, board or nullcontext():
            loop.run(
                connection.nodes, connection.description, min(request.stop_after or rounds, rounds)
            )
        result = finish("completed" if loop.state.round == rounds else "stopped")
        mention_divergence(experiment, result.summary)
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
        if isinstance(error, OSError) and error.errno in UNWRITABLE:
            cause = cannot_write(folder.path, error)
        advice = f"The run failed after round {loop.state.round}. {how_to_resume}"
        raise RunError(cause, advice=advice) from error
    if loop.state.round < rounds:
        logger.warning("Stopped after round %d. %s", loop.state.round, how_to_resume)
    return result
