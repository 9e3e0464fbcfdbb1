"""The server's messages in the SuperLink. No call here waits for a node."""

from dataclasses import dataclass, field
from typing import Any

import httpx
from flwr.app import Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import message_pb2, runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.serverapp import Grid
from flwr.superlink.grid import HttpGrid

from fedsim.runtimes.flower_internals.objects import Download

_LIFE_SECONDS = 365 * 24 * 3600  # Flower's 12 hours would limit how long a node may train


@dataclass(eq=False)
class Letter:
    """One question, of which several copies may have been sent. A reply to any answers it."""

    copies: list[str] = field(default_factory=list)
    replies: dict[str, Download | None] = field(default_factory=dict)
    """By the copy that they answer; None for one that was collected, or is of no use."""

    @property
    def is_spent(self) -> bool:
        """Whether the newest copy will have no further reply."""
        return not self.copies or self.replies.get(self.copies[-1], True) is None


class Mailbox:
    def __init__(self, grid: Grid) -> None:
        assert isinstance(grid, HttpGrid)
        self._grid, self._client, self._run = grid, grid._runtime_client, grid.run.run_id
        self._node = Node(node_id=SUPERLINK_NODE_ID)

    def send(self, letter: Letter, node: int, kind: str, content: RecordDict) -> None:
        """An earlier copy is withdrawn. What has been uploaded in reply to it is kept."""
        message = Message(content, node, kind, ttl=_LIFE_SECONDS)
        (id,) = self._grid.push_messages([message])
        for earlier in letter.copies[-1:]:
            self._delete(earlier)
        letter.copies += [id] if id else []

    def close(self, letter: Letter) -> None:
        """Free the SuperLink of its objects."""
        for id in (*letter.copies[-1:], *(reply.id for reply in letter.replies.values() if reply)):
            self._delete(id)

    def collect(self, letters: list[Letter]) -> dict[Letter, Message]:
        """The replies that have become whole. Their letters stay open."""
        asked = {
            id: letter for letter in letters for id in letter.copies if id not in letter.replies
        }
        if asked:
            found = self._client.PullMessages(runtime_pb2.PullAppMessagesRequest(message_ids=asked))
            for header, tree in zip(found.messages_list, found.message_object_trees, strict=True):
                if (id := header.metadata.reply_to_message_id) in asked:
                    asked[id].replies[id] = Download(tree)
        whole = {letter: self._advance(letter) for letter in letters if letter.replies}
        return {letter: reply for letter, reply in whole.items() if reply is not None}

    def _advance(self, letter: Letter) -> Message | None:
        id, download = next(reversed(letter.replies.items()))
        if download is None:
            return None
        try:
            if (reply := download.advance(self._pull)) is None:
                return None
        except httpx.TransportError:
            raise
        except Exception:  # the bytes are a stranger's, and may fail in any way
            reply = None
        self._delete(download.id)
        letter.replies[id] = None
        return reply

    def _pull(self, id: str) -> Any:
        request = message_pb2.PullObjectRequest(node=self._node, run_id=self._run, object_id=id)
        return self._client.PullObject(request)

    def _delete(self, id: str) -> None:
        self._client.ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(
                node=self._node, run_id=self._run, message_object_id=id
            )
        )
