"""Devices as the server's nodes: one client each, which keeps its state and is not trusted."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import RunError, abridge
from fedsim.core.randomness import Integers
from fedsim.deploy import reply_validation
from fedsim.deploy.device_log import DeviceLog
from fedsim.deploy.messenger import DeviceMessenger, Drop, Exchange
from fedsim.deploy.round_exchange import (
    AsyncExchange,
    Check,
    ProtocolExchange,
    RoundExchange,
    ScoresExchange,
)
from fedsim.federation import messages
from fedsim.federation.arrivals import Arrivals
from fedsim.federation.in_flight import InFlight
from fedsim.federation.messages import Assignment, Broadcast, ClientRows, Report, Scores
from fedsim.federation.node.client_states import Snapshot
from fedsim.federation.node.node import Node
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.rounds import Dropped, DropReason, Responses
from fedsim.federation.server.coordinator import Coordinator
from fedsim.federation.server.device_nodes import DeviceNodes, Receipts
from fedsim.federation.server.nodes import AnswerCheck, QuorumError
from fedsim.federation.stages.recording.recorder import recorded_clients

logger = logging.getLogger(__name__)

_COMMIT_TOKEN = "fedsim.ticket"


def accepted_tokens(pieces: Iterable[Snapshot], devices: int) -> Integers:
    """From a checkpoint: for each device, the token of the last reply that the server accepted."""
    tokens = np.zeros(devices, np.int64)
    for piece in pieces:
        tokens[piece.clients] = piece.rows[_COMMIT_TOKEN].numpy()
    return tokens


class Devices(DeviceNodes):
    training = "on each device"

    def __init__(
        self, messenger: DeviceMessenger, setup: NodeSetup, coordinator: Coordinator
    ) -> None:
        """`setup` has made-up samples for each client, on which every round is tried first."""
        self._messenger, self._settings = messenger, coordinator.plan.server
        self._sizes = coordinator.plan.federation.sizes.numpy()
        self._recorded = recorded_clients(setup.terms.get("record", {}))
        self._halves = coordinator.halves
        self._trial = Node(replace(setup, backend="loop"), torch.device("cpu"))
        self._accepted = np.zeros(len(self._sizes), np.int64)
        self._offered: dict[int, int] = {}
        self._scores: dict[int, Scores] = {}
        self._log = DeviceLog(messenger.names, self._trial.trainer.model.task)
        self._shares_model = setup.strategy.shares_model
        self._at_work = AsyncExchange()

    def train(self, broadcast: Broadcast, assignment: Assignment, score: bool) -> Responses:
        cohort = assignment.clients.tolist()
        check = self._checker(broadcast, assignment) if cohort else None
        round = self._round(broadcast, assignment, check, score)
        asked = list(range(len(self._sizes))) if score else cohort
        title = f"{'The poll of round' if assignment.is_poll else 'Round'} {assignment.round}"
        dropped = {c: why for c, why in self._exchange(round, asked, title).items() if c in cohort}
        if not round.has_enough():
            self._require_quorum(title, round.quorum, dropped)
        self._offered = {c: round.tokens[c].this for c, r in round.reports.items() if r.weight}
        self._scores = round.scores
        if not assignment.is_poll:
            self._log.trained(self._offered)
        if score:
            self._log.scored(round.scores, is_of_last_round=True)
        reports = [round.reports[client] for client in sorted(round.reports)]
        scores = [round.scores[client] for client in sorted(round.scores)]
        return Responses(reports, _by_reason(dropped), scores)

    def revoked(self) -> set[int]:
        return self._messenger.revoked()

    def receipts(self) -> Receipts:
        return Receipts(self._offered, self._scores)

    def take_up(self, receipts: Receipts) -> None:
        self._offered, self._scores = receipts
        self._log.trained(self._offered)
        if self._scores:
            self._log.scored(self._scores, is_of_last_round=True)

    def busy(self, in_flight: InFlight) -> Integers:
        return np.array(sorted(self._at_work.rounds), np.int64)

    def arrivals(
        self, in_flight: InFlight, broadcast: Broadcast, assignment: Assignment, deadline: float
    ) -> Arrivals:
        check = self._checker(broadcast, assignment) if len(assignment.clients) else None
        round = self._round(broadcast, assignment, check, False)
        return _DeviceArrivals(self, round, assignment.round)

    def ask(
        self, title: str, questions: dict[int, bytes], quorum: int, is_sound: AnswerCheck
    ) -> tuple[dict[int, bytes], Dropped]:
        exchange = ProtocolExchange(questions, quorum, is_sound)
        dropped = self._exchange(exchange, list(questions), title)
        if not exchange.has_enough():
            self._require_quorum(title, quorum, dropped)
        return exchange.answers, _by_reason(dropped)

    def own_metrics(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._log.take()

    def commit(self) -> None:
        self._accepted[list(self._offered)] = list(self._offered.values())

    def score(self, broadcast: Broadcast) -> list[Scores]:
        self._let_all_finish()
        round = self._round(broadcast, None, None, True)
        self._exchange(round, list(range(len(self._sizes))), "Evaluation")
        if self._shares_model:
            self._log.scored(round.scores, is_of_last_round=False)
        return [round.scores[client] for client in sorted(round.scores)]

    def score_clients(
        self, broadcast: Broadcast, assignment: Assignment, is_new: bool
    ) -> list[ClientRows]:
        self._let_all_finish()
        tokens = self._accepted.copy()
        if is_new:
            tokens[list(self._offered)] = list(self._offered.values())
        names = set(self._score_form(broadcast))
        exchange = ScoresExchange(broadcast.to_record(), assignment, tokens, names)
        self._exchange(exchange, assignment.clients.tolist(), "Evaluation")
        self._log.scored_clients(exchange.scores)
        return list(exchange.scores.values())

    def client_models(
        self, broadcast: Broadcast, assignment: Assignment, is_new: bool
    ) -> dict[str, Tensor]:
        raise RunError("Real devices do not hand out their models.")

    def changes(self) -> Iterator[Snapshot]:
        yield Snapshot(np.arange(len(self._sizes)), {_COMMIT_TOKEN: torch.tensor(self._accepted)})

    def restore(self, pieces: Iterable[Snapshot]) -> None:
        self._accepted[:] = accepted_tokens(pieces, len(self._sizes))

    def _round(
        self,
        broadcast: Broadcast,
        assignment: Assignment | None,
        check: Check | None,
        score: bool,
    ) -> RoundExchange:
        asked = self._sizes if assignment is None else assignment.clients
        form, quorum = (
            self._score_form(broadcast) if score else None,
            min(max(self._settings.quorum, assignment.quorum if assignment else 1), len(asked)),
        )
        record = broadcast.to_record()
        return RoundExchange(record, assignment, self._accepted, quorum, check, form)

    def _score_form(self, broadcast: Broadcast) -> dict[str, float]:
        trainer = self._trial.trainer
        model = trainer.sharing.whole_model(broadcast.parameters, broadcast.buffers)
        return trainer.model.score(*model, trainer.data.samples[:2])

    def _require_quorum(self, title: str, quorum: int, dropped: dict[int, Drop]) -> None:
        """If all have answered, another try would give the same, and the round is void."""
        if dropped:
            names = self._messenger.names
            absent = abridge(f"{names[client]} ({why})" for client, why in dropped.items())
            raise QuorumError(
                f"{title} lacks its quorum of {quorum} without {absent}.",
                is_passing=all(why.reason is DropReason.LOST for why in dropped.values()),
            )

    def _let_all_finish(self) -> None:
        """A device takes one message at a time. The updates that are still due are discarded."""
        at_work, self._at_work = self._at_work, AsyncExchange()
        at_work.is_content = True
        if working := sorted(at_work.rounds.keys() - set(at_work.arrived)):
            self._messenger.exchange(at_work, working, "Evaluation", self._settings.deadline)

    def _exchange(
        self, exchange: Exchange, clients: list[int], title: str, until_first: bool = False
    ) -> dict[int, Drop]:
        deadline = self._settings.deadline
        found = self._messenger.exchange(exchange, clients, title, deadline, until_first)
        dropped = dict(sorted(found.items()))
        for client, why in dropped.items() if until_first or exchange.has_enough() else ():
            logger.warning("%s goes on without %s (%s).", title, self._messenger.names[client], why)
        return dropped

    def _checker(self, broadcast: Broadcast, assignment: Assignment) -> Check:
        one_step = replace(assignment.select(np.zeros(1, np.int64)), epochs=np.zeros(1))
        extras = {
            n: v for n, v in broadcast.extras.items() if not n.startswith(messages.ENGINE_PREFIX)
        }
        trial = self._trial.train(replace(broadcast, extras=extras), one_step)
        self._trial.states.settle(0)
        if not trial.accepted.all():
            raise RunError("One step on made-up samples was not finite. Lower client.lr.")
        trial = Report.from_content(trial.to_content())
        model = broadcast.filled(*self._trial.initial_model).parameters
        hides_sizes, recorded = trial.sizes[0] == 1, self._recorded.get(assignment.round, set())

        def check(report: Report, client: int) -> Report | DropReason:
            for half in reversed(self._halves):
                report = half.decode(report, trial, model)
            size = 1 if hides_sizes else int(self._sizes[client])
            return (
                reply_validation.fault_in_report(report, trial, client, size, client in recorded)
                or report
            )

        return check


class _DeviceArrivals(Arrivals):
    def __init__(self, devices: Devices, exchange: RoundExchange, round: int) -> None:
        self._devices, self._exchange, self._round = devices, exchange, round
        self._at_work, self._title = devices._at_work, f"Round {round}"
        self._reports: list[Report] = []
        self._offered: dict[int, int] = {}
        self._dropped: dict[int, Drop] = {}

    def __len__(self) -> int:
        return len(self._at_work.rounds)

    def submit(self, client: int) -> None:
        self._at_work.rounds[client] = self._exchange

    def next_arrival(self, has_alternative: bool) -> bool:
        at_work = self._at_work
        if at_work.arrived:
            report, token = at_work.take(self._round)
            self._reports.append(report)
            if report.weight:
                self._offered[int(report.clients[0])] = token
            return bool(report.weight)
        at_work.is_content = has_alternative
        dropped = self._devices._exchange(at_work, sorted(at_work.rounds), self._title, True)
        for client in dropped:
            del at_work.rounds[client]
        self._dropped |= dropped
        return False

    def responses(self) -> Responses:
        if not self._offered:
            self._devices._require_quorum(self._title, 1, self._dropped)
        self._devices.take_up(Receipts(self._offered, {}))
        reports = sorted(self._reports, key=lambda report: report.clients[0])
        return Responses(reports, _by_reason(self._dropped))


def _by_reason(dropped: dict[int, Drop]) -> Dropped:
    grouped = defaultdict(list)
    for client, why in dropped.items():
        grouped[why.reason].append(client)
    return dict(grouped)
