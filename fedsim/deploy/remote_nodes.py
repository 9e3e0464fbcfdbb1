"""Devices as the server's nodes: one client each, which keeps its state and is not trusted."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from flwr.app import RecordDict

from fedsim.core.errors import RunError
from fedsim.core.randomness import Integers
from fedsim.deploy import reply_validation
from fedsim.deploy.messenger import DeviceMessenger, Drop, Exchange
from fedsim.deploy.round_exchange import AsyncExchange, Check, RoundExchange, ScoresExchange
from fedsim.federation import messages
from fedsim.federation.messages import Assignment, Broadcast, ClientScores, Report, Scores
from fedsim.federation.node.client_states import Snapshot
from fedsim.federation.node.node import Node
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.rounds import DropReason, Responses
from fedsim.federation.server.nodes import RealNodes
from fedsim.federation.settings import ServerSettings
from fedsim.federation.stages.recording.recorder import Recorder

logger = logging.getLogger(__name__)

_COMMIT_TOKEN = "fedsim.ticket"
_MOST_VOID_ROUNDS = 3


@dataclass
class _SizeQuery:
    sizes: dict[int, int] = field(default_factory=dict)

    def message_for(self, client: int) -> tuple[str, RecordDict]:
        return messages.ROSTER, RecordDict()

    def receive(self, client: int, content: RecordDict) -> DropReason | None:
        try:
            (size,) = messages.from_record(content, "roster")["sizes"].long().tolist()
            self.sizes[client] = int(size)
        except Exception:
            return DropReason.MISSHAPEN
        return None if 0 < size < 2**40 else DropReason.MISSHAPEN

    def has_enough(self) -> bool:
        return False


def enrol_devices(messenger: DeviceMessenger) -> Integers:
    """Enrol every device, waiting for as long as that takes, and return their sizes."""
    query, clients = _SizeQuery(), list(range(len(messenger.names)))
    if dropped := messenger.exchange(query, clients, None):
        lines = (f"{messenger.names[client]} {why}." for client, why in sorted(dropped.items()))
        raise RunError("\n".join(["The run cannot begin.", *lines]))
    return np.array([query.sizes[client] for client in clients])


class Devices(RealNodes):
    are_devices = True
    training = "on each device"

    def __init__(
        self,
        messenger: DeviceMessenger,
        setup: NodeSetup,
        sizes: Integers,
        settings: ServerSettings,
    ) -> None:
        """`setup` has made-up samples for each client, on which every round is tried first."""
        self._messenger, self._sizes, self._settings = messenger, sizes, settings
        self._recorded = next((s.plan for s in setup.stages if isinstance(s, Recorder)), {})
        self._stages = setup.stages
        self._trial = Node(replace(setup, backend="loop"), torch.device("cpu"))
        self._accepted = np.zeros(len(sizes), np.int64)
        self._offered: dict[int, int] = {}
        self._void_rounds = 0
        self._at_work = AsyncExchange()

    def train(self, broadcast: Broadcast, assignment: Assignment, score: bool) -> Responses:
        cohort = assignment.clients.tolist()
        check = self._checker(broadcast, assignment) if cohort else None
        round = self._round(broadcast, assignment, check, score)
        asked = list(range(len(self._sizes))) if score else cohort
        dropped = defaultdict(list)
        title = f"{'The poll of round' if assignment.is_poll else 'Round'} {assignment.round}"
        for client, why in self._exchange(round, asked, title).items():
            if client in cohort:
                dropped[why.reason].append(client)
        if not (round.has_enough() and (assignment.is_poll or not cohort)):
            self._count_round(round.has_enough(), round.quorum)
        self._offered = {c: round.tokens[c].this for c, r in round.reports.items() if r.weight}
        reports = [round.reports[client] for client in sorted(round.reports)]
        return Responses(reports, dict(dropped), [round.scores[c] for c in sorted(round.scores)])

    def busy(self) -> Integers:
        return np.array(sorted(self._at_work.rounds), np.int64)

    def train_asynchronously(
        self,
        broadcast: Broadcast,
        assignment: Assignment,
        queue: Integers,
        places: int,
        wanted: int,
    ) -> Responses:
        check = self._checker(broadcast, assignment) if len(queue) else None
        round, at_work = self._round(broadcast, assignment, check, False), self._at_work
        waiting, reports, dropped = queue.tolist(), list[Report](), defaultdict(list)
        self._offered = {}
        while len(self._offered) < wanted:
            while waiting and len(at_work.rounds) < places:
                at_work.rounds[waiting.pop(0)] = round
            if at_work.arrived:
                report, token = at_work.take(assignment.round)
                reports.append(report)
                self._offered |= {int(report.clients[0]): token} if report.weight else {}
            elif at_work.rounds:
                at_work.is_content = bool(self._offered or waiting)
                clients, title = sorted(at_work.rounds), f"Round {assignment.round}"
                for client, why in self._exchange(at_work, clients, title, True).items():
                    dropped[why.reason].append(client)
                    del at_work.rounds[client]
            else:
                break
        self._count_round(bool(self._offered), 1)
        return Responses(sorted(reports, key=lambda report: report.clients[0]), dict(dropped))

    def commit(self) -> None:
        self._accepted[list(self._offered)] = list(self._offered.values())

    def score(self, broadcast: Broadcast) -> list[Scores]:
        self._let_all_finish()
        round = self._round(broadcast, None, None, True)
        self._exchange(round, list(range(len(self._sizes))), "Evaluation")
        return [round.scores[client] for client in sorted(round.scores)]

    def score_clients(
        self, broadcast: Broadcast, assignment: Assignment, is_new: bool
    ) -> list[ClientScores]:
        self._let_all_finish()
        tokens = self._accepted.copy()
        if is_new:
            tokens[list(self._offered)] = list(self._offered.values())
        names = set(self._score_form(broadcast))
        exchange = ScoresExchange(broadcast.to_record(), assignment, tokens, names)
        self._exchange(exchange, assignment.clients.tolist(), "Evaluation")
        return list(exchange.scores.values())

    def changes(self) -> Iterator[Snapshot]:
        yield Snapshot(np.arange(len(self._sizes)), {_COMMIT_TOKEN: torch.tensor(self._accepted)})

    def restore(self, pieces: Iterable[Snapshot]) -> None:
        self._accepted[:] = 0
        for piece in pieces:
            self._accepted[piece.clients] = piece.rows[_COMMIT_TOKEN].numpy()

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
            min(self._settings.quorum, len(asked)),
        )
        record = broadcast.to_record()
        return RoundExchange(record, assignment, self._accepted, quorum, check, form, self._stages)

    def _score_form(self, broadcast: Broadcast) -> dict[str, float]:
        trainer = self._trial.trainer
        model = trainer.sharing.whole_model(broadcast.parameters, broadcast.buffers)
        return trainer.model.score(*model, trainer.data.samples[:2])

    def _count_round(self, has_enough: bool, quorum: int) -> None:
        self._void_rounds = 0 if has_enough else self._void_rounds + 1
        if self._void_rounds == _MOST_VOID_ROUNDS:
            raise RunError(
                f"{_MOST_VOID_ROUNDS} rounds in a row had fewer than {quorum} usable "
                "updates. See `fedsim deploy status`, and the devices' logs."
            )

    def _let_all_finish(self) -> None:
        """A device takes one message at a time. The updates that are still due are discarded."""
        at_work, self._at_work = self._at_work, AsyncExchange()
        at_work.is_content = True
        if working := sorted(at_work.rounds.keys() - set(at_work.arrived)):
            self._messenger.exchange(at_work, working, self._settings.deadline)

    def _exchange(
        self, exchange: Exchange, clients: list[int], title: str, until_first: bool = False
    ) -> dict[int, Drop]:
        found = self._messenger.exchange(exchange, clients, self._settings.deadline, until_first)
        dropped = dict(sorted(found.items()))
        for client, why in dropped.items():
            logger.warning("%s goes on without %s (%s).", title, self._messenger.names[client], why)
        return dropped

    def _checker(self, broadcast: Broadcast, assignment: Assignment) -> Check:
        one_step = replace(assignment.select(np.zeros(1, np.int64)), epochs=np.zeros(1))
        trial = self._trial.train(broadcast, one_step)
        self._trial.states.settle(0)
        if not trial.accepted.all():
            raise RunError("One step on made-up samples was not finite. Lower client.lr.")
        trial = Report.from_content(trial.to_content())
        hides_sizes, recorded = trial.sizes[0] == 1, self._recorded.get(assignment.round, set())

        def check(report: Report, client: int) -> Report | DropReason:
            for stage in reversed(self._stages):
                report = stage.decode(report, trial, broadcast.parameters)
            size = 1 if hides_sizes else int(self._sizes[client])
            return (
                reply_validation.fault_in_report(report, trial, client, size, client in recorded)
                or report
            )

        return check
