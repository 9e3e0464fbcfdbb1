"""The server's line to its nodes, over any Flower `Grid`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedsim.errors import RunError
from fedsim.federation import messages
from fedsim.federation.client_states import Snapshot
from fedsim.federation.messages import Assignment, Broadcast, Report, from_record, to_record
from fedsim.flower.private import CLIENT_APP_RAISED
from fedsim.randomness import Integers


class NodeLostError(RunError):
    """A node went away with its state. The run can go on from its checkpoint."""


class Nodes:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._ids = sorted(grid.get_node_ids())
        rosters = self._ask_all(messages.ROSTER, RecordDict)
        hosted = [from_record(roster, "roster")["clients"].numpy() for roster in rosters]
        self._host_of = np.empty(sum(map(len, hosted)), np.int64)
        for host, clients in enumerate(hosted):
            self._host_of[clients] = host
        self.training = "; ".join(dict.fromkeys(str(r["node"]["training"]) for r in rosters))

    def train(self, broadcast: Broadcast, assignment: Assignment) -> list[Report]:
        shared = broadcast.to_record()
        contents = {
            node: assignment.select(positions).to_content(shared)
            for node, positions in self._by_node(assignment.clients).items()
            if len(positions)
        }
        return [Report.from_content(reply) for reply in self._exchange(messages.TRAIN, contents)]

    def score(self, broadcast: Broadcast) -> list[dict[str, float]]:
        shared = broadcast.to_record()
        replies: list[Any] = self._ask_all(
            messages.EVALUATE, lambda: RecordDict({"broadcast": shared})
        )
        return [dict(reply["totals"]) for reply in replies]

    def snapshot(self, accepted_round: int) -> Snapshot:
        config = ConfigRecord({"accepted": accepted_round})
        replies = self._ask_all(messages.SNAPSHOT, lambda: RecordDict({"config": config}))
        return Snapshot.merge(Snapshot.from_tensors(from_record(r, "snapshot")) for r in replies)

    def restore(self, snapshot: Snapshot) -> None:
        contents = {
            node: RecordDict({"snapshot": to_record(snapshot.select(positions).to_tensors())})
            for node, positions in self._by_node(snapshot.clients).items()
        }
        self._exchange(messages.RESTORE, contents)

    def _by_node(self, clients: Integers) -> dict[int, Integers]:
        hosts = self._host_of[clients]
        return {node: np.flatnonzero(hosts == host) for host, node in enumerate(self._ids)}

    def _ask_all(self, message_type: str, content: Callable[[], RecordDict]) -> list[RecordDict]:
        return self._exchange(message_type, {node: content() for node in self._ids})

    def _exchange(self, message_type: str, contents: dict[int, RecordDict]) -> list[RecordDict]:
        """The replies in the order of the nodes, so that sums do not depend on who was first."""
        sent = [Message(content, node, message_type) for node, content in contents.items()]
        replies = {r.metadata.reply_to_message_id: r for r in self._grid.send_and_receive(sent)}
        answers = []
        for message in sent:
            reply = replies.get(message.metadata.message_id)
            if reply is None:
                raise NodeLostError("a node did not answer")
            if reply.has_error() and reply.error.code == CLIENT_APP_RAISED:
                raise RunError(f"A client failed:\n{reply.error.reason}")
            if reply.has_error():
                raise NodeLostError(reply.error.reason)
            answers.append(reply.content)
        return answers
