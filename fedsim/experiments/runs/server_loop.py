"""The one server loop: rounds over a Flower `Grid`, with checkpoints and recovery."""

import copy
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fedsim.core.errors import RunError, abridge
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.checkpoint import Checkpoints
from fedsim.experiments.runs.display import Display
from fedsim.experiments.runs.divergence import DivergedError, advice
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.migrations import models_for_the_clients, with_todays_buffers
from fedsim.experiments.runs.overview import overview
from fedsim.experiments.runs.signals import Signals
from fedsim.federation.rounds import Outcome, RoundResult
from fedsim.federation.server.nodes import NodeLostError, Nodes, QuorumError
from fedsim.federation.server.round_log import RoundLog
from fedsim.federation.server.state import ServerState

logger = logging.getLogger(__name__)

_LOSSES_WITHOUT_PROGRESS = 3
_TRIES_FOR_A_QUORUM = 3

Listener = Callable[[dict[str, Any]], object]
"""Gets each round's metrics, and stops the run by returning True."""


class ServerLoop:
    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        display: Display,
        signals: Signals,
        listeners: Sequence[Listener],
    ) -> None:
        self._listeners = listeners
        self._experiment = experiment
        self._folder = folder
        self._display = display
        self._signals = signals
        self._checkpoints = Checkpoints(
            folder,
            len(experiment.plan.federation.sizes),
            can_fall_back=not experiment.plan.on_devices or not experiment.setup.client_state(),
        )
        self.are_nodes_in_step = False
        """Whether the nodes hold the clients' state that goes with `state`."""
        self.state = self._stored_state() or experiment.initial
        """The server after the last finished round."""
        self._log = RoundLog(experiment.coordinator)
        for half in experiment.coordinator.halves:
            half.open(folder.path)
        self._saved_round = self.state.round
        self._saved_at = time.monotonic()

    @property
    def is_finished(self) -> bool:
        return self._experiment.coordinator.is_finished(self.state)

    def run(self, nodes: Nodes, runtime: str, last_round: int) -> None:
        """Run up to `last_round`. However that ends, what was finished is checkpointed."""
        self._display.begin(
            overview(self._experiment)
            | {"training": nodes.training, "runtime": runtime}
            | {"run folder": str(self._folder.path)}
        )
        losses, furthest = 0, -1
        while True:
            try:
                self._go_back_to_checkpoint(nodes)
                self._run_rounds(nodes, last_round)
                return
            except NodeLostError as lost:
                self.are_nodes_in_step = False
                losses = 1 if self.state.round > furthest else losses + 1
                furthest = max(furthest, self.state.round)
                if losses == _LOSSES_WITHOUT_PROGRESS:
                    raise RunError(
                        f"{lost}, {losses} times without getting past round {furthest}. It may "
                        "have run out of memory; Ray's logs will say."
                    ) from lost
                logger.warning(
                    "%s. Replacing it, and going back to round %d.", lost, self._saved_round
                )

    def _run_rounds(self, nodes: Nodes, last_round: int) -> None:
        interval = 0 if nodes.are_devices else self._experiment.scenario.runtime.checkpoint_seconds
        if last_round == 0:
            started = time.perf_counter()
            scores, self.state = self._experiment.coordinator.evaluate(self.state, nodes)
            seconds = time.perf_counter() - started
            self._folder.append_metrics({"round": 0, **scores, "seconds": seconds})
        try:
            while self.state.round < last_round and not self.is_finished:
                started = time.perf_counter()
                result = self._run_round(nodes)
                row = self._log.row(result, time.perf_counter() - started)
                with self._signals.deferred():
                    self._commit(result, row, nodes)
                answers = [tell(copy.deepcopy(row)) for tell in self._listeners]
                if result.outcome.is_divergence:
                    raise DivergedError(
                        f"The run diverged in round {row['round']}: {result.outcome.value}. The "
                        "model from before that round is kept. "
                        + advice(self._experiment, row["round"])
                    )
                if any(isinstance(answer, bool | np.bool_) and answer for answer in answers):
                    if not result.schedule.evaluates:
                        self._evaluate_last_round(nodes)
                    break
                if time.monotonic() - self._saved_at >= interval:
                    self._save(nodes)
        except NodeLostError:
            raise
        except BaseException:
            # An unfinished round has changed nothing, here or on the nodes.
            with suppress(RunError, OSError):
                self._save(nodes)
            raise
        self._save(nodes)
        if self.is_finished:
            self._checkpoints.keep_only_the_one_in_use()

    def _evaluate_last_round(self, nodes: Nodes) -> None:
        scores, self.state = self._experiment.coordinator.evaluate(self.state, nodes)
        self._folder.amend_metrics(scores)

    def _run_round(self, nodes: Nodes) -> RoundResult:
        """A round that devices left without its quorum is not skipped, but tried again."""
        tries = 0
        while True:
            try:
                return self._experiment.coordinator.run_round(self.state, nodes)
            except QuorumError as missed:
                tries += not missed.is_passing
                if tries == _TRIES_FOR_A_QUORUM:
                    raise RunError(
                        f"{missed} It was tried {tries} times. See `fedsim deploy status` and the "
                        "devices' logs, or resume with a lower --quorum."
                    ) from missed
                logger.warning("%s Trying it again.", missed)

    def _commit(self, result: RoundResult, row: dict[str, Any], nodes: Nodes) -> None:
        responses, evaluator = result.responses, self._experiment.coordinator.evaluator
        if len(responses.rejected) and result.outcome is not Outcome.NO_FINITE_UPDATE:
            not_finite = np.setdiff1d(responses.rejected, result.metrics.get("out_of_range", []))
            if len(not_finite):
                logger.warning(
                    "Round %d: rejected updates that are not finite, from client %s.",
                    *(result.schedule.round, abridge(not_finite)),
                )
        of_last_round, of_this_round = nodes.own_metrics()
        if (scores_of_last_round := evaluator.pool(responses.scores)) or of_last_round:
            self._folder.amend_metrics(scores_of_last_round | of_last_round)
        row |= of_this_round
        self._folder.append_metrics(row)
        if not result.outcome.is_divergence:
            self.state = result.state.committed()
        if result.outcome is Outcome.UPDATED:
            nodes.commit()
        self._display.advance(row, scores_of_last_round)

    def _save(self, nodes: Nodes) -> None:
        if self.are_nodes_in_step and self.state.round > self._saved_round:
            with self._signals.deferred():
                self._folder.sync_metrics()
                # Nodes give each change out once, so after a failure here no later try is whole.
                self.are_nodes_in_step = False
                self._checkpoints.save(self.state, nodes.changes())
                self.are_nodes_in_step = True
                self._saved_round, self._saved_at = self.state.round, time.monotonic()

    def _stored_state(self) -> ServerState | None:
        if (state := self._checkpoints.server()) is None:
            return None
        layout, model = self._experiment.plan.federation.layout, self._experiment.assembled.model
        with self._folder.reading():
            state = with_todays_buffers(state, layout, model)
        plan = self._experiment.plan
        if state.own_floats is not None and not plan.requirements.sends_buffers:
            state, snapshot = models_for_the_clients(state, plan.on_devices)
            self._checkpoints.save(state, [snapshot])
        return state

    def _go_back_to_checkpoint(self, nodes: Nodes) -> None:
        state = self._stored_state() or self._experiment.initial.copy()
        with self._signals.deferred():
            self.state = state
            self._folder.rewind_metrics(state.round)
        nodes.restore(self._checkpoints.clients())
        self.are_nodes_in_step = True
