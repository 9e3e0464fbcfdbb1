"""A secure round on the server: whose updates may be summed, and summing them only once."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fedsim.core.errors import RunError, abridge
from fedsim.core.randomness import Integers
from fedsim.federation.messages import Assignment, Broadcast
from fedsim.federation.rounds import Dropped, Outcome, Responses, RoundResult, Schedule
from fedsim.federation.server.device_nodes import DeviceNodes
from fedsim.federation.server.nodes import AnswerCheck, Nodes, QuorumError
from fedsim.federation.stages.base import Exchange, ServerHalf
from fedsim.federation.stages.secure import payload, protocol
from fedsim.federation.stages.secure.aggregator import Aggregator
from fedsim.federation.stages.secure.fixed_point import NARROW
from fedsim.federation.stages.secure.journal import Journal, MaskedRound
from fedsim.federation.stages.secure.payload import Payload

logger = logging.getLogger(__name__)

_RANGE = f"the range of secure aggregation, ±{NARROW.largest:,.0f}"


class SecureServer(ServerHalf):
    occasional_metrics = ("out_of_range",)

    def __init__(self, sizes: Integers, quorum: int, cohort_size: int | None) -> None:
        """`cohort_size` is given if every round has so many clients with data."""
        self._sizes, self._quorum, self._cohort_size = sizes, quorum, cohort_size
        self._cohort: list[int] = []
        self.out_of_range: list[int] = []
        """The clients that the last round left out for that."""

    def notes(self) -> dict[str, str]:
        return {"aggregation": f"secure: {self._promise()}"}

    def _promise(self) -> str:
        if self._cohort_size is None:
            return "the server gets only a sum over a majority of each round's cohort, at least 2"
        threshold = protocol.threshold_of(self._cohort_size)
        least = max(threshold, min(self._quorum, self._cohort_size))
        # Those who collude take their own updates off the sum, and their shares must give no key.
        colluders = min(least - 2, threshold - 1)
        return (
            f"the server gets only a sum over at least {least} of a round's {self._cohort_size} "
            f"clients, and no single update unless {colluders + 1} of them "
            f"{'collude' if colluders else 'colludes'} with it"
        )

    def open(self, folder: Path) -> None:
        self._journal = Journal(folder)

    def end_round(self, result: RoundResult) -> RoundResult:
        if not self.out_of_range:
            return result
        return replace(result, metrics=result.metrics | {"out_of_range": self.out_of_range})

    def exchange(
        self,
        inner: Exchange,
        schedule: Schedule,
        nodes: Nodes,
        broadcast: Broadcast,
        assignment: Assignment,
    ) -> Responses:
        self._cohort = schedule.cohort[self._sizes[schedule.cohort] > 0].tolist()
        round, journal = assignment.round, self._journal
        devices = nodes if isinstance(nodes, DeviceNodes) else None
        if devices is not None and (kept := journal.kept(round)) is not None:
            masked, receipts = kept
            self._require_quorum(masked)
            devices.take_up(receipts)
            return self._unmasked(masked, nodes)
        members = set(self._cohort) - (devices.revoked() if devices else set())
        masked, least = self._masked(inner, nodes, broadcast, assignment, members)
        survivors = masked.responses.accepted.tolist()
        summed = journal.survivors(round)
        if summed is None and len(survivors) < least:
            return self._withheld(masked)
        if summed is not None and summed != survivors:
            raise _summed_before(round, summed)
        self._require_quorum(masked)
        if devices is not None:  # a simulation gets the same round again by replaying it
            journal.keep(masked, devices.receipts())
        return self._unmasked(masked, nodes)

    def _masked(
        self,
        inner: Exchange,
        nodes: Nodes,
        broadcast: Broadcast,
        assignment: Assignment,
        members: set[int],
    ) -> tuple[MaskedRound, int]:
        """The steps before unmasking, and the fewest survivors whose sum may be revealed."""
        round, dropped = assignment.round, Dropped()
        clients = [client for client in assignment.clients.tolist() if self._sizes[client]]
        threshold = protocol.threshold_of(len(members))  # also of those who are offline
        least = max(threshold, min(self._quorum, len(self._cohort)))
        if nodes.are_devices and (summed := self._journal.survivors(round)) is not None:
            if not members.issuperset(summed):
                raise _summed_before(round, summed)
            logger.warning("Round %d was summed before, and needs the same devices again.", round)
            clients, threshold, least = summed, protocol.threshold_of(len(summed)), len(summed)
        session = Aggregator(partial(_ask, nodes, round, dropped)).begin(
            clients, int(self._sizes[clients].sum()), threshold, least
        )
        peers, least = sorted(session.sealed), max(least, session.threshold)
        terms = {
            protocol.PEERS: torch.tensor(peers, dtype=torch.int64),
            protocol.SESSION: torch.tensor(session.number),
        }
        work = assignment.select(np.flatnonzero(np.isin(assignment.clients, peers)))
        responses = inner(
            replace(broadcast, extras=broadcast.extras | terms), replace(work, quorum=least)
        )
        responses = replace(responses, dropped=_add(dropped, responses.dropped))
        return MaskedRound(round, session, payload.masked_sum(responses.reports), responses), least

    def _require_quorum(self, masked: MaskedRound) -> None:
        """A sum that is revealed must move the model, or the next round would repeat this one."""
        survivors = len(masked.responses.accepted)
        if survivors < min(self._quorum, len(self._cohort)):
            raise RunError(
                f"Round {masked.round} was summed over {survivors} clients before server.quorum "
                f"was raised. Resume with a quorum of {survivors} until that round is done."
            )

    def _unmasked(self, masked: MaskedRound, nodes: Nodes) -> Responses:
        responses, form = masked.responses, Payload.of_masked(masked.masked_sum)
        survivors = responses.accepted.tolist()
        self._journal.fix_survivors(masked.round, survivors)
        # Their updates are in, so those who are absent now have not dropped out.
        aggregator = Aggregator(partial(_ask, nodes, masked.round, Dropped()))
        try:
            total = aggregator.unmask(
                masked.session, form.ring, form.join(masked.masked_sum), survivors
            )
        except QuorumError as missed:
            if missed.is_passing:  # they are there but have lost their keys, so waiting is no use
                self._journal.discard()
            raise
        assert total is not None  # nodes that lack a quorum raise
        self.out_of_range = payload.out_of_range(responses.reports)
        if self.out_of_range:
            logger.warning(
                "Round %d goes on without client %s, whose update has a value beyond %s.",
                *(masked.round, abridge(self.out_of_range), _RANGE),
            )
        scale = masked.session.total_weight / sum(report.weight for report in responses.reports)
        means = form.split(form.ring.decode(total) * scale)
        return replace(responses, reports=[payload.with_means(r, means) for r in responses.reports])

    def _withheld(self, masked: MaskedRound) -> Responses:
        responses, form = masked.responses, Payload.of_masked(masked.masked_sum)
        self.out_of_range = payload.out_of_range(responses.reports)
        if self.out_of_range:
            raise RunError(
                f"Round {masked.round} has too few updates for a sum: that of client "
                f"{abridge(self.out_of_range)} is finite, but has a value beyond {_RANGE}. Scale "
                "the data or the strategy's messages, lower client.lr if the steps are that large, "
                "or turn server.secure_aggregation off."
            )
        logger.warning("Round %d has too few clients left for a secure sum.", masked.round)
        zeros = form.split(form.ring.decode(form.ring.zeros()))
        reports = [payload.with_means(report, zeros) for report in responses.reports]
        verdict = Outcome.VOID if len(responses.accepted) else None
        return replace(responses, reports=reports, verdict=verdict)


def _ask(
    nodes: Nodes,
    round: int,
    dropped: Dropped,
    step: str,
    questions: dict[int, bytes],
    least: int,
    check: AnswerCheck,
) -> dict[int, bytes]:
    answers, absent = nodes.ask(f"Round {round} ({step})", questions, least, check)
    _add(dropped, absent)
    return answers


def _add(dropped: Dropped, more: Dropped) -> Dropped:
    for reason, clients in more.items():
        dropped[reason] = sorted([*dropped.get(reason, []), *clients])
    return dropped


def _summed_before(round: int, clients: list[int]) -> RunError:
    return RunError(
        f"Round {round} has been summed securely over clients {abridge(clients)}, and a sum over "
        "others would reveal single updates as the difference. Resume with the settings and the "
        "clients that it had, or start a new run."
    )
