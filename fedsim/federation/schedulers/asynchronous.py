"""Asynchronous rounds: a number of clients are always at work, and the server takes what arrives.

A round lasts from one version of the model to the next. It fills the free places, and then puts a
new client in the place of each that arrives, until it has enough updates.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedsim.core.randomness import choose, hashed
from fedsim.federation.messages import CLIENT_SECONDS, Assignment, Broadcast
from fedsim.federation.rounds import Outcome, Responses, RoundResult, Schedule
from fedsim.federation.schedulers.clock import Clock
from fedsim.federation.schedulers.synchronous import SynchronousScheduler
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState


@dataclass(frozen=True)
class AsynchronousScheduler(SynchronousScheduler):
    buffer_size: int
    clock: Clock | None
    """Real devices have none."""

    def occasional_metrics(self) -> tuple[str, ...]:
        return CLIENT_SECONDS, "staleness"

    @property
    def concurrency(self) -> int:
        return min(self.federation.cohort_size, len(self._with_data))

    def schedule(self, state: ServerState, nodes: Nodes) -> Schedule:
        busy = nodes.busy(state.in_flight)
        wanted, seed = self.concurrency - len(busy) + self.buffer_size - 1, self.federation.seed
        everyone, round = self._with_data, state.round + 1
        drawn = choose(min(wanted + len(busy), len(everyone)), len(everyone), seed, "cohort", round)
        idle = np.setdiff1d(everyone[drawn], busy)
        idle = idle[np.argsort(hashed(seed, "idle", round, idle))[:wanted]]
        schedule = self.schedule_of(state, np.sort(idle))
        return schedule if self.clock is None else self.clock.timed(schedule)

    def participants(self, round: int) -> None:
        return None

    def gather(
        self, schedule: Schedule, nodes: Nodes, broadcast: Broadcast, own: Assignment, score: bool
    ) -> Responses:
        order = np.argsort(hashed(self.federation.seed, "dispatch", own.round, own.clients))
        deadline = math.inf if self.clock is None else self.clock.deadline
        at_work = nodes.arrivals(schedule.start.in_flight, broadcast, own, deadline)
        waiting, accepted = deque(own.clients[order].tolist()), 0
        while accepted < self.buffer_size and (waiting or len(at_work)):
            while waiting and len(at_work) < self.concurrency:
                at_work.submit(waiting.popleft())
            accepted += at_work.next_arrival(has_alternative=bool(accepted or waiting))
        responses = at_work.responses()
        # By twice the usual age, most of a batch has arrived, and the rest should let go of it.
        old = schedule.round - 2 * self.concurrency // self.buffer_size
        responses = replace(responses, in_flight=responses.in_flight.detaching(old))
        # Stale changes would pile up, so the buffers move toward the arrivals' own values. By this
        # share they follow the last update of about every client at work.
        return replace(responses, share=min(len(responses.accepted) / self.concurrency, 1))

    def judge(self, schedule: Schedule, responses: Responses) -> Outcome:
        if len(responses.accepted):
            return Outcome.UPDATED
        is_divergence = len(responses.rejected) and not responses.dropped
        return Outcome.NO_FINITE_UPDATE if is_divergence else Outcome.VOID

    def metrics(self, result: RoundResult) -> dict[str, Any]:
        ages = [
            r.staleness[r.accepted] for r in result.responses.reports if r.staleness is not None
        ]
        metrics = {"staleness": float(np.concatenate(ages).mean())} if any(map(len, ages)) else {}
        seconds = result.state.in_flight.seconds - result.schedule.start.in_flight.seconds
        return metrics | ({} if self.clock is None else {"simulated_seconds": seconds})

    def notes(self) -> dict[str, str]:
        step = min(self.buffer_size, len(self._with_data))
        text = (
            f"{self.concurrency:,} clients train at once; a round takes the next {step:,} to arrive"
        )
        return {"asynchrony": text} | ({} if self.clock is None else self.clock.notes())
