"""The one server loop: rounds over a Flower `Grid`, with checkpoints and recovery."""

import copy
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fedsim.core.errors import RunError
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.checkpoint import Checkpoints
from fedsim.experiments.runs.display import Display
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.overview import overview
from fedsim.experiments.runs.signals import Signals
from fedsim.federation.server.coordinator import Outcome
from fedsim.federation.server.nodes import NodeLostError, Nodes
from fedsim.federation.stages.privacy.ledger import Ledger
from fedsim.federation.stages.recording.store import save_records

logger = logging.getLogger(__name__)

_LOSSES_WITHOUT_PROGRESS = 3

Callback = Callable[[dict[str, Any]], object]


class DivergedError(RunError):
    """Training produced numbers that are not finite."""


class ServerLoop:
    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        display: Display,
        signals: Signals,
        callbacks: Sequence[Callback],
    ) -> None:
        self._callbacks = callbacks
        self._experiment = experiment
        self._folder = folder
        self._display = display
        self._signals = signals
        self._checkpoints = Checkpoints(
            folder,
            len(experiment.coordinator.federation.sizes),
            can_fall_back=experiment.remote is None or not experiment.setup.client_state(),
        )
        self._can_save = False
        self.state = self._checkpoints.server() or experiment.initial
        """The server after the last finished round."""
        privacy = experiment.coordinator.privacy
        self.ledger = None if privacy is None else Ledger(folder.ledger, privacy)
        self._saved_round = self.state.round
        self._saved_at = time.monotonic()

    def run(self, nodes: Nodes, runtime: str, last_round: int) -> None:
        """Play up to `last_round`. However that ends, what was finished is checkpointed."""
        nodes.before_resending = self.ledger.charge_again if self.ledger else None
        self._display.begin(
            overview(self._experiment)
            | {"training": nodes.training, "runtime": runtime}
            | {"run folder": str(self._folder.path)}
        )
        losses, furthest = 0, -1
        while True:
            try:
                self._go_back_to_checkpoint(nodes)
                self._play(nodes, last_round)
                return
            except NodeLostError as lost:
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

    def _play(self, nodes: Nodes, last_round: int) -> None:
        interval = 0 if nodes.are_devices else self._experiment.scenario.runtime.checkpoint_seconds
        if last_round == 0:
            self._folder.append_metrics(
                self._experiment.coordinator.assess_start(self.state, nodes)
            )
        try:
            while self.state.round < last_round:
                outcome = self._play_round(nodes)
                with self._signals.deferred():
                    save_records(self._folder, self.state.round + 1, outcome.attachments)
                    if outcome.late_scores:
                        self._folder.amend_metrics(outcome.late_scores)
                    self._folder.append_metrics(outcome.metrics)
                    self.state = outcome.state.settled()
                    if outcome.counts:
                        nodes.accept()
                    self._display.advance(outcome.metrics, outcome.late_scores)
                answers = [tell(copy.deepcopy(outcome.metrics)) for tell in self._callbacks]
                if outcome.divergence:
                    raise DivergedError(
                        f"The run diverged in round {self.state.round + 1}: {outcome.divergence}. "
                        "The model from before that round is kept. Lower client.lr, or set "
                        "client.clip_norm."
                    )
                if any(isinstance(answer, bool | np.bool_) and answer for answer in answers):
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
        if self.state.round == self._experiment.scenario.rounds:
            self._checkpoints.keep_only_the_one_in_use()

    def _play_round(self, nodes: Nodes) -> Outcome:
        coordinator, round = self._experiment.coordinator, self.state.round + 1
        if self.ledger is None:
            return coordinator.play(self.state, nodes)
        with self._signals.deferred():
            self.ledger.charge(round, coordinator.cohort(round))
        outcome = coordinator.play(self.state, nodes)
        if coordinator.settings.evaluates(round, coordinator.rounds):
            outcome.metrics["epsilon"] = self.ledger.epsilon(round)
            outcome.metrics.update({"secret_noise": True} if nodes.are_devices else {})
        return outcome

    def _save(self, nodes: Nodes) -> None:
        if self._can_save and self.state.round > self._saved_round:
            with self._signals.deferred():
                self._folder.sync_metrics()
                # Nodes give each change out once, so after a failure here no later try is whole.
                self._can_save = False
                self._checkpoints.save(self.state, nodes.changes())
                self._can_save = True
                self._saved_round, self._saved_at = self.state.round, time.monotonic()

    def _go_back_to_checkpoint(self, nodes: Nodes) -> None:
        state = self._checkpoints.server() or self._experiment.initial.copy()
        with self._signals.deferred():
            self.state = state
            self._folder.rewind_metrics(state.round)
        nodes.restore(self._checkpoints.clients())
        self._can_save = True
