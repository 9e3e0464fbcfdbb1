"""Asynchronous rounds: a number of clients are always at work, and the server takes what arrives.

A round lasts from one version of the model to the next. It fills the free places, and then puts a
new client in the place of each that arrives, until it has enough updates. Which clients those are
does not depend on the times, so in a simulation they all train in one batch, at the round's start,
and their updates wait in `InFlight` until they are due.
"""

import heapq
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from fedsim.core.randomness import choose, hashed
from fedsim.federation.in_flight import Flight, InFlight, flights_of, report_of
from fedsim.federation.messages import Assignment, Broadcast
from fedsim.federation.rounds import Outcome, Responses, RoundResult, Schedule
from fedsim.federation.schedulers.clock import CLIENT_SECONDS, Clock
from fedsim.federation.schedulers.synchronous import SynchronousScheduler
from fedsim.federation.server.nodes import Nodes, RealNodes
from fedsim.federation.server.state import ServerState


@dataclass(frozen=True)
class AsynchronousScheduler(SynchronousScheduler):
    buffer_size: int
    clock: Clock | None
    """Real devices have none."""

    occasional_metrics = (CLIENT_SECONDS, "staleness")

    @property
    def concurrency(self) -> int:
        return min(self.federation.cohort_size, len(self._with_data))

    def schedule(self, state: ServerState, nodes: Nodes) -> Schedule:
        busy = nodes.busy() if isinstance(nodes, RealNodes) else state.in_flight.clients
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
        if isinstance(nodes, RealNodes):
            limits = self.concurrency, self.buffer_size
            responses = nodes.train_asynchronously(broadcast, own, own.clients[order], *limits)
        else:
            trained = nodes.train(broadcast, own, False)
            flights = {f.client: f for r in trained.reports for f in flights_of(r, own.round)}
            queue = [flights[client] for client in own.clients[order].tolist()]
            responses = self._next_arrivals(schedule, queue, trained)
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

    def _next_arrivals(
        self, schedule: Schedule, queue: list[Flight], trained: Responses
    ) -> Responses:
        """Run the clock until the buffer is full, or nobody is at work."""
        assert self.clock is not None
        before, ties, deadline = schedule.start.in_flight, count(), self.clock.deadline
        now, waiting = before.seconds, iter(queue)
        at_work = [(flight.arrival, next(ties), flight) for flight in before.flights]

        def start_next() -> None:
            if (flight := next(waiting, None)) is not None:
                due = now + min(flight.work[CLIENT_SECONDS], deadline)
                heapq.heappush(at_work, (due, next(ties), replace(flight, arrival=due)))

        for _ in range(self.concurrency - len(at_work)):
            start_next()
        arrived, missing = [], self.buffer_size
        while at_work and missing:
            now, _, flight = heapq.heappop(at_work)
            arrived.append(flight)
            if missing := missing - flight.accepted:
                start_next()
        # By twice the usual age, most of a batch has arrived, and the rest should let go of it.
        old = schedule.round - 2 * self.concurrency // self.buffer_size
        left = (f.detached() if f.round == old else f for _, _, f in sorted(at_work))
        report = replace(report_of(arrived, schedule.round), attachments=trained.attachments)
        return Responses([report], in_flight=InFlight(now, tuple(left)))
