"""Devices as the server's nodes: one client each, which keeps its state and is not trusted."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from flwr.app import ArrayRecord, RecordDict

from fedsim.core.errors import RunError
from fedsim.core.randomness import Integers
from fedsim.deploy import reply_validation
from fedsim.deploy.messenger import DeviceMessenger, Drop
from fedsim.federation import messages
from fedsim.federation.messages import Assignment, Broadcast, CommitTokens, Report, Scores
from fedsim.federation.node.client_states import Snapshot
from fedsim.federation.node.node import Node, NodeSetup
from fedsim.federation.rounds import DropReason, Responses
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.settings import ServerSettings
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.recording.recorder import Recorder

logger = logging.getLogger(__name__)

_COMMIT_TOKEN = "fedsim.ticket"
_MOST_VOID_ROUNDS = 3

# From what a client sent to the report to use, or to what is wrong with it.
_Check = Callable[[Report, int], Report | DropReason]


@dataclass
class _SizeQuery:
    sizes: dict[int, int] = field(default_factory=dict)

    def message_for(self, client: int, again: bool) -> tuple[str, RecordDict]:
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


@dataclass
class _RoundExchange:
    """Work for the cohort, evaluation for all, or both."""

    broadcast: ArrayRecord
    assignment: Assignment | None
    accepted: Integers
    quorum: int
    check_report: _Check | None
    score_form: dict[str, float] | None
    stages: tuple[Stage, ...]
    tokens: dict[int, CommitTokens] = field(default_factory=dict)
    reports: dict[int, Report] = field(default_factory=dict)
    scores: dict[int, Scores] = field(default_factory=dict)

    def message_for(self, client: int, again: bool) -> tuple[str, RecordDict]:
        if self.assignment is None or client not in self.assignment.clients:
            return messages.EVALUATE, RecordDict({"broadcast": self.broadcast})
        own = self.assignment.select(np.flatnonzero(self.assignment.clients == client))
        for stage in self.stages if again else ():
            stage.begin_round(own.round, own.clients, is_resent=True)
        # Random, so that no token from before a crash of the server is ever given out again.
        self.tokens[client] = CommitTokens(1 + secrets.randbits(62), int(self.accepted[client]))
        content = own.to_content(self.broadcast)
        content["tokens"] = self.tokens[client].to_record()
        return messages.TRAIN if self.score_form is None else messages.TRAIN_AND_EVALUATE, content

    def receive(self, client: int, content: RecordDict) -> DropReason | None:
        try:
            if self.check_report is not None and client in self.tokens:
                if CommitTokens.from_content(content) != self.tokens[client]:
                    return DropReason.REPEATED
                report = self.check_report(Report.from_content(content), client)
                if isinstance(report, DropReason):
                    return report
                self.reports[client] = report
            if self.score_form is not None:
                scores = messages.scores_from_content(content)
                if fault := reply_validation.fault_in_scores(scores, self.score_form):
                    return None if client in self.reports else fault
                self.scores[client] = scores
        except Exception:  # the bytes are a stranger's, and may fail in any way
            return None if client in self.reports else DropReason.MISSHAPEN
        return None

    def has_enough(self) -> bool:
        if self.assignment is None:
            return len(self.scores) >= self.quorum
        return sum(report.weight > 0 for report in self.reports.values()) >= self.quorum


class Devices(Nodes):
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

    def train(self, broadcast: Broadcast, assignment: Assignment, score: bool) -> Responses:
        cohort = assignment.clients.tolist()
        check = self._checker(broadcast, assignment) if cohort else None
        round = self._round(broadcast, assignment, check, score)
        asked = list(range(len(self._sizes))) if score else cohort
        dropped = defaultdict(list)
        for client, why in self._exchange(round, asked, f"Round {assignment.round}").items():
            if client in cohort:
                dropped[why.reason].append(client)
        self._void_rounds = 0 if round.has_enough() else self._void_rounds + 1
        if self._void_rounds == _MOST_VOID_ROUNDS:
            raise RunError(
                f"{_MOST_VOID_ROUNDS} rounds in a row had fewer than {round.quorum} usable "
                "updates. See `fedsim deploy status`, and the devices' logs."
            )
        self._offered = {c: round.tokens[c].this for c, r in round.reports.items() if r.weight}
        reports = [round.reports[client] for client in sorted(round.reports)]
        return Responses(reports, dict(dropped), [round.scores[c] for c in sorted(round.scores)])

    def commit(self) -> None:
        self._accepted[list(self._offered)] = list(self._offered.values())

    def score(self, broadcast: Broadcast) -> list[Scores]:
        round = self._round(broadcast, None, None, True)
        self._exchange(round, list(range(len(self._sizes))), "Evaluation")
        return [round.scores[client] for client in sorted(round.scores)]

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
        check: _Check | None,
        score: bool,
    ) -> _RoundExchange:
        trainer, asked = (
            self._trial.trainer,
            self._sizes if assignment is None else assignment.clients,
        )
        form = (
            trainer.model.score(broadcast.parameters, broadcast.buffers, trainer.data.samples[:2])
            if score
            else None
        )
        quorum = min(self._settings.quorum, len(asked))
        return _RoundExchange(
            broadcast.to_record(),
            assignment,
            self._accepted,
            quorum,
            check,
            form,
            self._stages,
        )

    def _exchange(self, round: _RoundExchange, clients: list[int], title: str) -> dict[int, Drop]:
        dropped = dict(
            sorted(self._messenger.exchange(round, clients, self._settings.deadline).items())
        )
        for client, why in dropped.items():
            logger.warning("%s goes on without %s (%s).", title, self._messenger.names[client], why)
        return dropped

    def _checker(self, broadcast: Broadcast, assignment: Assignment) -> _Check:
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
