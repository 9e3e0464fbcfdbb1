"""The last of the stages: it masks what clients send, and the server gets only their sum."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.federation.messages import ENGINE_PREFIX, Assignment, Broadcast, Report
from fedsim.federation.rounds import Dropped, Responses
from fedsim.federation.server.nodes import AnswerCheck, Nodes
from fedsim.federation.stages.base import Gather, Outgoing, Stage
from fedsim.federation.stages.secure import masks, participant
from fedsim.federation.stages.secure.aggregator import Aggregator
from fedsim.training.local_training import LocalTraining

logger = logging.getLogger(__name__)

_PEERS, _SESSION = f"{ENGINE_PREFIX}peers", f"{ENGINE_PREFIX}session"
_FLOATS, _LOG, _WORK = (f"{ENGINE_PREFIX}{name}" for name in ("floats", "log.", "work."))
_LOSS = "local_loss"


@dataclass(frozen=True)
class SecureAggregation(Stage):
    sizes: Integers | None = None
    """Only the server has these."""
    quorum: int = 1
    _participants: dict[int, participant.Participant] = field(default_factory=dict)

    needs_single_updates: ClassVar[bool] = True

    @property
    def needs_true_updates(self) -> str:
        return "server.secure_aggregation"

    def notes(self) -> dict[str, str]:
        return {"aggregation": "secure: the server gets only the sum of a majority of the cohort"}

    # The client half.

    def on_node(self) -> Stage:
        return SecureAggregation()

    def answer(self, client: int, question: bytes) -> bytes:
        return participant.answer(self._participants, client, question)

    def encode(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        """Buffers and logs join the messages. A value out of range counts as not finite."""
        send = {name: rows.detach().double() for name, rows in outgoing.send.items()}
        if (floats := outgoing.floats) is not None and floats.numel():
            sent = training.initial_buffers(np.zeros(1, np.int64)).floats.to(floats)
            send[_FLOATS] = torch.where(floats == sent, 0, floats.double() - sent)
        send = {
            name: rows.where(rows.abs() <= masks.LARGEST, math.nan) for name, rows in send.items()
        }
        weights, log, work = (
            torch.from_numpy(outgoing.weights),
            dict(outgoing.log),
            dict(outgoing.work),
        )
        for prefix, own, names in ((_LOG, log, list(log)), (_WORK, work, work.keys() & {_LOSS})):
            for name in names:
                values = own[name].detach().reshape(-1).to("cpu", torch.float64)
                known = values.abs() <= masks.LARGEST
                # Their mean is not weighted, and leaves out those that are not known.
                send[prefix + name] = (
                    torch.stack([values.where(known, 0), known], 1) / weights[:, None]
                )
                own[name] = torch.full_like(values, math.nan)
        return replace(outgoing, send=send, log=log, work=work, floats=None)

    def encode_report(self, report: Report, broadcast: Broadcast) -> Report:
        """Without peers, as in a trial round, only the form of the messages goes out."""
        forms = {
            name: rows.new_zeros(rows.shape[1:], dtype=torch.int64)
            for name, rows in report.singles.items()
        }
        total = _flat(forms).numpy()
        if _PEERS in broadcast.extras:
            peers, session = broadcast.extras[_PEERS].tolist(), int(broadcast.extras[_SESSION])
            accepted = (
                report.clients[report.accepted].tolist(),
                report.sizes[report.accepted].tolist(),
            )
            for row, (client, weight) in enumerate(zip(*accepted, strict=True)):
                values = _flat({name: rows[row] for name, rows in report.singles.items()}).numpy()
                own = participant.in_session(self._participants, client, session)
                total += own.mask(values, weight, peers)
            for client in self._participants.keys() - set(peers):
                del self._participants[client]
        return replace(report, means=_shaped(torch.from_numpy(total), forms), singles={})

    # The server half.

    def gather(
        self, inner: Gather, nodes: Nodes, broadcast: Broadcast, assignment: Assignment
    ) -> Responses:
        assert self.sizes is not None
        clients, dropped = assignment.clients[self.sizes[assignment.clients] > 0], Dropped()
        total_weight = int(self.sizes[clients].sum())

        def ask(
            step: str, asked: dict[int, bytes], least: int, check: AnswerCheck
        ) -> dict[int, bytes]:
            answers, absent = nodes.ask(f"Round {assignment.round} ({step})", asked, least, check)
            if step != "unmasking":  # by then their updates are in
                _add(dropped, absent)
            return answers

        aggregator = Aggregator(ask, min(self.quorum, len(clients)))
        peers = aggregator.begin(clients.tolist(), total_weight)
        terms = {
            _PEERS: torch.tensor(peers, dtype=torch.int64),
            _SESSION: torch.tensor(aggregator.session),
        }
        own = assignment.select(np.flatnonzero(np.isin(assignment.clients, peers)))
        responses = inner(
            replace(broadcast, extras=broadcast.extras | terms),
            replace(own, quorum=aggregator.least_survivors),
        )
        responses = replace(responses, dropped=_add(dropped, responses.dropped))
        sent = [report for report in responses.reports if report.weight]
        masked = sum((_flat(report.means) for report in sent), torch.zeros(1, dtype=torch.int64))
        total = aggregator.unmask(masked.numpy(), responses.accepted.tolist())
        if total is None:
            logger.warning("Round %d has too few clients left for a secure sum.", assignment.round)
        if not sent:
            return responses
        scale = masks.RESOLUTION * total_weight / sum(report.weight for report in sent)
        sums = 0 * masked if total is None else torch.from_numpy(total)
        means = _shaped(sums.double() * scale, sent[0].means)
        reports = [_with_means(report, means) for report in responses.reports]
        return replace(responses, reports=reports, is_withheld=total is None)


def _with_means(report: Report, means: dict[str, Tensor]) -> Report:
    """As if each of its clients had sent the cohort's means."""

    def filled(prefix: str, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        pairs = {name: means[prefix + name] for name in columns if prefix + name in means}
        return columns | {n: (a / b).expand_as(columns[n]) for n, (a, b) in pairs.items()}

    return replace(
        report,
        means={name: mean for name, mean in means.items() if not name.startswith(ENGINE_PREFIX)},
        buffers=report.buffers._replace(floats=means.get(_FLOATS, report.buffers.floats)),
        logs=filled(_LOG, report.logs),
        work=filled(_WORK, report.work),
    )


def _flat(tensors: dict[str, Tensor]) -> Tensor:
    parts = [tensors[name].reshape(-1) for name in sorted(tensors)]
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.int64)


def _shaped(flat: Tensor, like: dict[str, Tensor]) -> dict[str, Tensor]:
    names = sorted(like)
    parts = flat.split([like[name].numel() for name in names]) if names else ()
    return {name: part.view(like[name].shape) for name, part in zip(names, parts, strict=True)}


def _add(dropped: Dropped, more: Dropped) -> Dropped:
    for reason, clients in more.items():
        dropped[reason] = sorted([*dropped.get(reason, []), *clients])
    return dropped
