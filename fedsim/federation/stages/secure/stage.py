"""The last of the stages: it masks what clients send, and the server gets only their sum."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from fedsim.core.randomness import Integers
from fedsim.federation.messages import Assignment, Broadcast, Report
from fedsim.federation.rounds import Responses, RoundResult
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.stages.base import Gather, Outgoing, Stage
from fedsim.federation.stages.secure import payload, protocol
from fedsim.federation.stages.secure.participant import Participants
from fedsim.federation.stages.secure.payload import Payload
from fedsim.federation.stages.secure.server_half import ServerHalf
from fedsim.training.local_training import LocalTraining


@dataclass(frozen=True)
class SecureAggregation(Stage):
    server: ServerHalf | None = None
    """A device has none."""
    device_folder: Path | None = None
    """Where a device keeps what it needs to finish a round after a restart."""
    _participants: Participants = field(default_factory=Participants)

    needs_single_updates: ClassVar[bool] = True
    occasional_metrics: ClassVar[tuple[str, ...]] = ("out_of_range",)

    @property
    def needs_true_updates(self) -> str:
        return "server.secure_aggregation"

    def notes(self) -> dict[str, str]:
        return {"aggregation": f"secure: {self._server.promise()}"}

    # The client half.

    def on_node(self) -> Stage:
        return SecureAggregation(_participants=Participants(self.device_folder))

    def answer(self, client: int, question: bytes) -> bytes:
        return self._participants.answer(client, question)

    def encode(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        return payload.gathered(outgoing, training.initial_buffers(np.zeros(1, np.int64)).floats)

    def encode_report(self, report: Report, broadcast: Broadcast) -> Report:
        """Without peers, as in a trial round, only the form of the messages goes out."""
        form = Payload({name: rows.shape[1:] for name, rows in report.singles.items()})
        ring, total = form.ring, form.ring.zeros()
        if protocol.PEERS in broadcast.extras:
            peers = broadcast.extras[protocol.PEERS].tolist()
            session = int(broadcast.extras[protocol.SESSION])
            clients, weights = report.clients[report.accepted], report.sizes[report.accepted]
            for row, client in enumerate(clients.tolist()):
                values = form.join({name: rows[row] for name, rows in report.singles.items()})
                weight = int(weights[row])
                masked = self._participants.mask(client, session, ring, values, weight, peers)
                ring.add(total, masked)
            self._participants.forget_all_but(peers)
        return replace(report, means=form.split_masked(total), singles={})

    # The server half.

    @property
    def _server(self) -> ServerHalf:
        assert self.server is not None
        return self.server

    def open(self, folder: Path) -> None:
        self._server.open(folder)

    def begin_round(self, round: int, clients: Integers) -> None:
        self._server.begin_round(clients)

    def gather(
        self, inner: Gather, nodes: Nodes, broadcast: Broadcast, assignment: Assignment
    ) -> Responses:
        return self._server.gather(inner, nodes, broadcast, assignment)

    def end_round(self, result: RoundResult) -> RoundResult:
        if not (clients := self._server.out_of_range):
            return result
        return replace(result, metrics=result.metrics | {"out_of_range": clients})
