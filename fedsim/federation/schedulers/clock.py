"""Scheduling on a simulated clock: clients that are offline, and a deadline."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers, uniform
from fedsim.federation.messages import CLIENT_SECONDS
from fedsim.federation.rounds import Outcome, Responses, RoundResult, Schedule
from fedsim.federation.schedulers.base import SchedulerWrapper
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState

logger = logging.getLogger(__name__)

Values = NDArray[np.float64]

_BYTES_A_MEGABIT = 125_000


@dataclass(frozen=True)
class Clock:
    speed: Values
    upload: Values
    download: Values
    dropout: Values
    seed: int
    deadline: float

    def offline(self, round: int, clients: Integers) -> NDArray[np.bool_]:
        return uniform(self.seed, "offline", round, clients) < self.dropout[clients]

    def timed(self, schedule: Schedule) -> Schedule:
        """With rates for `simulated_seconds`: only the nodes know what each client did."""
        clients = schedule.cohort
        down, up = (_BYTES_A_MEGABIT * rate[clients] for rate in (self.download, self.upload))
        limit = np.full(len(clients), self.deadline)
        timing = torch.from_numpy(np.stack([down, self.speed[clients], up, limit], axis=1))
        return replace(schedule, online=~self.offline(schedule.round, clients), timing=timing)

    def waited_for(self, responses: Responses) -> float:
        times = [float(r.work[CLIENT_SECONDS].max()) for r in responses.reports if len(r.clients)]
        return min(max(times, default=0.0), self.deadline)

    def notes(self) -> dict[str, str]:
        def span(values: Values) -> str:
            return " to ".join(
                dict.fromkeys(
                    f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in (values.min(), values.max())
                )
            )

        text = f"{span(self.speed)} samples/s; {span(self.upload)} Mbit/s up"
        text += f", {span(self.download)} down"
        text += f"; offline {self.dropout.mean():.0%} of the time" if self.dropout.any() else ""
        return {"devices": text + f"; deadline {self.deadline:g} s" * (self.deadline < np.inf)}


def simulated_seconds(
    timing: Tensor, bytes_down: int, gradients: Tensor, bytes_up: int
) -> tuple[Tensor, NDArray[np.bool_]]:
    """Each client's time for its round, and whether that passes the deadline."""
    down, speed, up, deadline = timing.cpu().T
    seconds = bytes_down / down + gradients / speed + bytes_up / up
    return seconds, (seconds > deadline).numpy()


@dataclass(frozen=True)
class ClockScheduler(SchedulerWrapper):
    clock: Clock

    def occasional_metrics(self) -> tuple[str, ...]:
        return (*self.inner.occasional_metrics(), CLIENT_SECONDS)

    def schedule(self, state: ServerState, nodes: Nodes) -> Schedule:
        return self.clock.timed(self.inner.schedule(state, nodes))

    def participants(self, round: int) -> Integers | None:
        clients = self.inner.participants(round)
        return None if clients is None else clients[~self.clock.offline(round, clients)]

    def metrics(self, result: RoundResult) -> dict[str, Any]:
        responses = result.responses
        if result.outcome is Outcome.VOID and len(responses.late):
            logger.warning("Round %d is void: too few met server.deadline.", result.schedule.round)
        seconds = sum(
            self.clock.waited_for(own) for own in (result.schedule.poll, responses) if own
        )
        return self.inner.metrics(result) | {"simulated_seconds": seconds}

    def notes(self) -> dict[str, str]:
        return self.inner.notes() | self.clock.notes()
