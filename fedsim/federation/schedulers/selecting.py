"""Rounds whose cohort the strategy chooses, after a poll if it wants one."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers, seeded
from fedsim.federation.replies import Replies
from fedsim.federation.rounds import Responses, Schedule
from fedsim.federation.schedulers.clock import Clock
from fedsim.federation.schedulers.synchronous import SynchronousScheduler
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.federation.strategy import Tensors
from fedsim.federation.strategy_kinds import SelectingStrategy


@dataclass(frozen=True)
class SelectingScheduler(SynchronousScheduler):
    strategy: SelectingStrategy
    calls: StrategyCalls
    clock: Clock | None

    def schedule(self, state: ServerState, nodes: Nodes) -> Schedule:
        offered = self.schedule_of(state, self._with_data)
        answers: Tensors = {}
        poll = Responses([])
        with seeded(self.federation.seed, "selection", offered.round):
            candidates = self.strategy.candidates(self.calls.view(offered))
            if candidates is not None:
                asked = self.schedule_of(state, _among(candidates, offered.cohort, "candidates"))
                poll = self._poll(asked, nodes)
                offered, replies = self.schedule_of(state, poll.accepted), Replies(poll.reports, 1)
                names = dict.fromkeys(name for report in poll.reports for name in report.singles)
                answers = {name: replies.each(name) for name in names}
            if len(offered.cohort):
                chosen = self.strategy.select(self.calls.view(offered), answers)
                offered = self.schedule_of(state, _among(chosen, offered.cohort, "select"))
        return replace(offered, poll=poll)

    def participants(self, round: int) -> None:
        return None

    def _poll(self, schedule: Schedule, nodes: Nodes) -> Responses:
        schedule = schedule if self.clock is None else self.clock.timed(schedule)
        broadcast, assignment = self.calls.instruct(self.calls.view(schedule), schedule)
        return nodes.train(broadcast, replace(assignment, is_poll=True), False)


def _among(chosen: object, offered: Integers, hook: str) -> Integers:
    clients = torch.as_tensor(chosen).reshape(-1).numpy(force=True)
    is_numbers = clients.dtype.kind in "iu" or not len(clients)
    if not (is_numbers and np.isin(clients, offered).all()) or len(set(clients)) < len(clients):
        raise InputError(
            f"strategy.name: {hook} must return distinct clients out of server.clients: their "
            "numbers, not their places there. Index server.clients by your choice."
        )
    return np.sort(clients).astype(np.int64)
