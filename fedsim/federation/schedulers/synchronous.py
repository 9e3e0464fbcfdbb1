"""Synchronous rounds: a sampled cohort trains from the newest model, and the server waits."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedsim.core.randomness import Integers
from fedsim.federation.rounds import Outcome, Responses, Schedule
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState
from fedsim.federation.settings import ServerSettings
from fedsim.federation.strategy import Federation


@dataclass(frozen=True)
class SynchronousScheduler(Scheduler):
    federation: Federation
    settings: ServerSettings
    rounds: int
    cohort_seed: int | None = field(default=None, repr=False, kw_only=True)
    """In place of the scenario's, for cohorts that must be secret."""

    def schedule(self, state: ServerState, nodes: Nodes) -> Schedule:
        return self.schedule_of(state, self._sampled(state.round + 1))

    def schedule_of(self, state: ServerState, cohort: Integers) -> Schedule:
        round, local = state.round + 1, self.federation.settings
        return Schedule(
            start=state,
            lr=local.rate(round, max(self.rounds, 1)),
            cohort=cohort,
            epochs=local.epochs_of(self.federation.sizes.numpy()[cohort]),
            online=np.ones(len(cohort), np.bool_),
            evaluates=self.settings.evaluates(round, self.rounds),
        )

    def participants(self, round: int) -> Integers | None:
        return self._sampled(round)

    @cached_property
    def _with_data(self) -> Integers:
        return np.flatnonzero(self.federation.sizes.numpy())

    def _sampled(self, round: int) -> Integers:
        seed = self.federation.seed if self.cohort_seed is None else self.cohort_seed
        return self.settings.cohort(seed, round, len(self.federation.sizes))

    def judge(self, schedule: Schedule, responses: Responses) -> Outcome:
        accepted = len(responses.accepted)
        # Real devices that did not answer may yet have good updates.
        if not accepted and len(responses.rejected) and not responses.dropped:
            return Outcome.NO_FINITE_UPDATE
        with_data = int(np.count_nonzero(self.federation.sizes.numpy()[schedule.cohort]))
        quorum = max(1, min(self.settings.quorum, with_data))
        return Outcome.UPDATED if accepted >= quorum else Outcome.VOID
