"""A round's questions to the devices, and their checked answers."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedsim.core.randomness import Integers
from fedsim.deploy import reply_validation
from fedsim.federation import messages
from fedsim.federation.messages import Assignment, ClientRows, CommitTokens, Report, Scores
from fedsim.federation.rounds import DropReason

# From what a client sent to the report to use, or to what is wrong with it.
Check = Callable[[Report, int], Report | DropReason]


@dataclass
class RoundExchange:
    """Work for the cohort, evaluation for all, or both."""

    broadcast: ArrayRecord
    assignment: Assignment | None
    accepted: Integers
    quorum: int
    check_report: Check | None
    score_form: dict[str, float] | None
    tokens: dict[int, CommitTokens] = field(default_factory=dict)
    reports: dict[int, Report] = field(default_factory=dict)
    scores: dict[int, Scores] = field(default_factory=dict)

    def message_for(self, client: int) -> tuple[str, RecordDict]:
        if self.assignment is None or client not in self.assignment.clients:
            return messages.EVALUATE, RecordDict({"broadcast": self.broadcast})
        own = self.assignment.select(np.flatnonzero(self.assignment.clients == client))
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


@dataclass
class AsyncExchange:
    """Lasts over the rounds. Each client at work belongs to the one in which it was called."""

    rounds: dict[int, RoundExchange] = field(default_factory=dict)
    arrived: list[int] = field(default_factory=list)
    """The clients whose reports the server has yet to take, in order."""
    is_content: bool = False
    """Whether the present round could end now."""

    def message_for(self, client: int) -> tuple[str, RecordDict]:
        return self.rounds[client].message_for(client)

    def receive(self, client: int, content: RecordDict) -> DropReason | None:
        fault = self.rounds[client].receive(client, content)
        self.arrived += [] if fault else [client]
        return fault

    def has_enough(self) -> bool:
        return self.is_content

    def take(self, round: int) -> tuple[Report, int]:
        """The earliest report, as it arrives in `round`, and its commit token."""
        own = self.rounds.pop(client := self.arrived.pop(0))
        assert own.assignment is not None
        staleness = np.array([round - own.assignment.round])
        return replace(own.reports.pop(client), staleness=staleness), own.tokens[client].this


@dataclass
class ScoresExchange:
    """Each device's scores on its own samples, under the model that serves it."""

    broadcast: ArrayRecord
    assignment: Assignment
    tokens: Integers
    form: set[str]
    """The names of a split's totals."""
    scores: dict[int, ClientRows] = field(default_factory=dict)

    def message_for(self, client: int) -> tuple[str, RecordDict]:
        own = self.assignment.select(np.flatnonzero(self.assignment.clients == client))
        content = own.to_content(self.broadcast)
        content["tokens"] = CommitTokens(0, int(self.tokens[client])).to_record()
        return messages.EVALUATE_CLIENTS, content

    def receive(self, client: int, content: RecordDict) -> DropReason | None:
        try:
            scores = messages.from_record(content, "scores")
            if fault := reply_validation.fault_in_client_scores(scores, client, self.form):
                return fault
        except Exception:  # the bytes are a stranger's, and may fail in any way
            return DropReason.MISSHAPEN
        self.scores[client] = scores
        return None

    def has_enough(self) -> bool:
        return bool(self.scores)


@dataclass
class ProtocolExchange:
    """A step of a stage's own protocol."""

    questions: dict[int, bytes]
    quorum: int
    is_sound: Callable[[int, bytes], bool]
    answers: dict[int, bytes] = field(default_factory=dict)

    def message_for(self, client: int) -> tuple[str, RecordDict]:
        return messages.PROTOCOL, messages.protocol_content({client: self.questions[client]})

    def receive(self, client: int, content: RecordDict) -> DropReason | None:
        with suppress(Exception):  # the bytes are a stranger's, and may fail in any way
            if self.is_sound(client, answer := messages.protocol_texts(content)[client]):
                self.answers[client] = answer
        return None if client in self.answers else DropReason.MISSHAPEN

    def has_enough(self) -> bool:
        return len(self.answers) >= self.quorum
