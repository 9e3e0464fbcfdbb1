"""Seeing a prepared run through in its folder, and saying how it ended, however it does."""

import copy
import logging
import shlex
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

from fedsim.core.errors import InputError, RunError, explain
from fedsim.core.options import dotted
from fedsim.core.storage.disk_space import UNWRITABLE, cannot_write
from fedsim.experiments.run_folder import FINISHED, RunFolder
from fedsim.experiments.runs.callback import Watcher
from fedsim.experiments.runs.display import Display
from fedsim.experiments.runs.divergence import DivergedError, require_bounded_loss
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.manifest import record_files
from fedsim.experiments.runs.private_runs import forget_key, store_key
from fedsim.experiments.runs.request import Request
from fedsim.experiments.runs.result import Result, model_of, summarise_run, write_results
from fedsim.experiments.runs.server_loop import Listener, ServerLoop
from fedsim.experiments.runs.signals import Signals
from fedsim.experiments.runs.tensorboard import Board
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.stages.privacy.ledger import BudgetSpentError
from fedsim.training.noise import SecretNoise

logger = logging.getLogger(__name__)


class StartedNodes(NamedTuple):
    nodes: Nodes
    description: str
    resume_command: str


def serve_run(
    experiment: Experiment,
    connection: StartedNodes,
    folder: RunFolder,
    request: Request,
    signals: Signals,
) -> Result:
    rounds = experiment.scenario.rounds
    display = Display(rounds, request.quiet)
    board = Board(folder.tensorboard) if experiment.scenario.runtime.tensorboard else None
    listeners: list[Listener] = [] if board is None else [board]
    if (own := Watcher.of(request.callback)) is not None:
        offers: dict[str, Callable[[], object]] = {
            "model": lambda: model_of(experiment, loop.state, connection.nodes).module,
            "folder": lambda: folder.path,
            "settings": lambda: copy.deepcopy(dotted(experiment.scenario.document)),
        }
        listeners.append(partial(own.tell, offers=offers))
    loop = ServerLoop(experiment, folder, display, signals, listeners)
    if loop.state.round > rounds:
        raise InputError(f"rounds: the run has already had {loop.state.round}. Give at least that.")
    how_to_resume = f"Continue with: {connection.resume_command} {shlex.quote(str(folder.path))}"
    if isinstance(experiment.plan.noise, SecretNoise) and experiment.plan.noise.key:
        how_to_resume = f"Keep its {folder.noise_key.name} secret. {how_to_resume}"

    def finish(status: str) -> Result:
        with signals.deferred():
            nodes = connection.nodes if loop.are_nodes_in_step else None
            result = write_results(status, experiment, loop.state, nodes, folder, request.curves)
            if status in FINISHED or loop.is_finished:
                forget_key(folder)
            return result

    try:
        store_key(folder, experiment.plan.noise)
        record_files(folder, experiment, loop.state.round)
        rows = folder.read_metrics()[: loop.state.round]
        folder.write_json(folder.summary, summarise_run("running", loop.state.round, rows))
        with display, board or nullcontext():
            loop.run(
                connection.nodes, connection.description, min(request.stop_after or rounds, rounds)
            )
        require_bounded_loss(experiment, loop.state, folder.read_metrics())
        result = finish("completed" if loop.is_finished else "stopped")
    except BudgetSpentError as spent:
        logger.warning("%s The run ends after round %d.", spent, loop.state.round)
        forget_key(folder)
        return finish("stopped")
    except KeyboardInterrupt:
        with suppress(OSError):
            finish("completed" if loop.is_finished else "stopped")
        logger.warning("Stopped after round %d. %s", loop.state.round, how_to_resume)
        raise
    except DivergedError:
        with suppress(OSError):
            finish("diverged")
        raise
    except Exception as error:
        is_the_callers = own is not None and error is own.raised
        with suppress(OSError):
            finish("stopped" if is_the_callers else "failed")
        if is_the_callers:
            raise
        cause = str(error).rstrip() if isinstance(error, InputError | RunError) else explain(error)
        if isinstance(error, OSError) and error.errno in UNWRITABLE:
            cause = cannot_write(folder.path, error)
        advice = f"The run failed after round {loop.state.round}. {how_to_resume}"
        raise RunError(cause, advice=advice) from error
    if not loop.is_finished:
        logger.warning("Stopped after round %d. %s", loop.state.round, how_to_resume)
    return result
