"""Nodes that simulate clients, over any Flower `Grid`. They are trusted, and all are waited for."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count

import numpy as np
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from torch import Tensor

from fedsim.core.errors import RunError
from fedsim.core.randomness import Integers
from fedsim.core.tensor_groups import group
from fedsim.federation import messages
from fedsim.federation.flower.internals import CLIENT_APP_RAISED
from fedsim.federation.messages import (
    Assignment,
    Broadcast,
    ClientRows,
    CommitTokens,
    Report,
    Scores,
    from_record,
    joined_rows,
    scores_from_content,
    to_record,
)
from fedsim.federation.node.client_states import Snapshot
from fedsim.federation.rounds import Dropped, Responses
from fedsim.federation.server.nodes import AnswerCheck, NodeLostError, Nodes


class Workers(Nodes):
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._ids = list(grid.get_node_ids())
        rosters = self._ask_all(messages.ROSTER, lambda _: RecordDict())
        hosted = [from_record(roster, "roster")["clients"].numpy() for roster in rosters]
        order = np.argsort([clients[0] for clients in hosted])  # a SuperLink's ids are random
        self._ids = [self._ids[place] for place in order]
        self._host_of = np.empty(sum(map(len, hosted)), np.int64)
        for host, place in enumerate(order):
            self._host_of[hosted[place]] = host
        self.training = "; ".join(dict.fromkeys(str(r["node"]["training"]) for r in rosters))
        self._tokens = count(1)
        self._accepted = dict.fromkeys(self._ids, 0)
        self._offered: dict[int, int] = {}

    def train(self, broadcast: Broadcast, assignment: Assignment, score: bool) -> Responses:
        """`score` is never asked of them: a separate exchange costs next to nothing here."""
        contents, token = self._assigned(broadcast, assignment), next(self._tokens)
        for node, content in contents.items():
            content["tokens"] = CommitTokens(token, self._accepted[node]).to_record()
        self._offered = dict.fromkeys(contents, token)
        return Responses(list(map(Report.from_content, self._exchange(messages.TRAIN, contents))))

    def ask(
        self, title: str, questions: dict[int, bytes], quorum: int, is_sound: AnswerCheck
    ) -> tuple[dict[int, bytes], Dropped]:
        clients = np.array(list(questions), np.int64)
        contents = {
            node: messages.protocol_content({c: questions[c] for c in clients[positions].tolist()})
            for node, positions in self._by_node(clients).items()
            if len(positions)
        }
        replies = map(messages.protocol_texts, self._exchange(messages.PROTOCOL, contents))
        return {client: text for reply in replies for client, text in reply.items()}, {}

    def commit(self) -> None:
        self._accepted |= self._offered

    def score(self, broadcast: Broadcast) -> list[Scores]:
        shared = broadcast.to_record()
        replies = self._ask_all(messages.EVALUATE, lambda _: RecordDict({"broadcast": shared}))
        return list(map(scores_from_content, replies))

    def score_clients(
        self, broadcast: Broadcast, assignment: Assignment, is_new: bool
    ) -> list[ClientRows]:
        return self._rows(messages.EVALUATE_CLIENTS, broadcast, assignment, is_new)

    def client_models(
        self, broadcast: Broadcast, assignment: Assignment, is_new: bool
    ) -> dict[str, Tensor]:
        parts = self._rows(messages.CLIENT_MODELS, broadcast, assignment, is_new)
        return group(joined_rows(parts), "model")

    def changes(self) -> Iterator[Snapshot]:
        asked = self._ids
        while asked:
            tokens = {node: CommitTokens(0, self._accepted[node]).to_record() for node in asked}
            contents = {node: RecordDict({"tokens": own}) for node, own in tokens.items()}
            replies = self._exchange(messages.SNAPSHOT, contents)
            pieces = [Snapshot.from_tensors(from_record(reply, "snapshot")) for reply in replies]
            asked = [node for node, piece in zip(asked, pieces, strict=True) if piece.rows]
            yield from (piece for piece in pieces if piece.rows)

    def restore(self, pieces: Iterable[Snapshot]) -> None:
        self._ask_all(messages.RESTORE, lambda _: RecordDict())
        for piece in pieces:
            contents = {
                node: RecordDict({"snapshot": to_record(piece.select(positions).to_tensors())})
                for node, positions in self._by_node(piece.clients).items()
                if len(positions)
            }
            self._exchange(messages.RESTORE, contents)

    def _rows(
        self, message_type: str, broadcast: Broadcast, own: Assignment, is_new: bool
    ) -> list[ClientRows]:
        contents = self._assigned(broadcast, own)
        tokens = self._accepted | (self._offered if is_new else {})
        for node, content in contents.items():
            content["tokens"] = CommitTokens(0, tokens[node]).to_record()
        return [from_record(reply, "scores") for reply in self._exchange(message_type, contents)]

    def _assigned(self, broadcast: Broadcast, assignment: Assignment) -> dict[int, RecordDict]:
        shared, is_split = broadcast.to_record(), len(self._ids) > 1
        return {
            node: (assignment.select(positions) if is_split else assignment).to_content(shared)
            for node, positions in self._by_node(assignment.clients).items()
            if len(positions)
        }

    def _by_node(self, clients: Integers) -> dict[int, Integers]:
        hosts = self._host_of[clients]
        return {node: np.flatnonzero(hosts == host) for host, node in enumerate(self._ids)}

    def _ask_all(self, message_type: str, content: Callable[[int], RecordDict]) -> list[RecordDict]:
        return self._exchange(message_type, {node: content(node) for node in self._ids})

    def _exchange(self, message_type: str, contents: dict[int, RecordDict]) -> list[RecordDict]:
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
