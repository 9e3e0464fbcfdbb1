"""The server's messages in the SuperLink, one for each node, and the nodes' replies.

A node that asks for a message holds none. So it is handed the same one at every request, until its
reply is whole.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.app.message.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import PushMessagesRequest, PushMessagesResponse
from flwr.superlink.servicer.fleet import fleet_handlers

from fedsim.federation.flower.internals import CLIENT_APP_RAISED
from fedsim.runtimes.flower_internals.link_state import LinkState
from fedsim.runtimes.flower_internals.objects import Download, MessageGoneError, Upload

_LIFE_SECONDS = 365 * 24 * 3600  # Flower's 12 hours would limit how long a node may train


@dataclass
class _Letter:
    header: Message
    deliveries: int = 0
    is_retired: bool = False
    reply: Download | None = None
    uploads: list[tuple[str, str]] = field(default_factory=list)
    """The session and the root of each reply. A later one need not repeat their pieces."""

    @property
    def id(self) -> str:
        return self.header.metadata.message_id


class Mailbox:
    def __init__(self, state: LinkState) -> None:
        self._state, self._objects = state, state.object_store
        self._letters: dict[int, _Letter] = {}
        self._answered: set[int] = set()
        self._changed = threading.Condition()
        self.on_send: Callable[[int], None] = lambda _: None
        state.hand_out = self._hand_out

    # For the server's thread.

    def send(self, node: int, kind: str, content: RecordDict) -> None:
        """It takes the place of any earlier message to that node."""
        run = self._state.run_id
        metadata = Metadata(
            run, "", SUPERLINK_NODE_ID, node, "", "", time.time(), _LIFE_SECONDS, kind
        )
        upload = Upload(make_message(metadata, content))
        with self._changed:
            missing = set(self._objects.preregister(run, upload.tree))
            for id in missing & upload.pieces:
                self._objects.put(id, upload.content(id))
            self.withdraw(node)
            self._letters[node] = _Letter(upload.header)
        self.on_send(node)

    def withdraw(self, node: int) -> None:
        with self._changed:
            self._answered.discard(node)
            if (letter := self._letters.pop(node, None)) is None:
                return
            self._state.delete_messages({letter.id})
            self._objects.delete(letter.id)
            for session, root in letter.uploads:
                self._state.end_upload(session)
                self._objects.delete(root)

    def clear(self) -> None:
        for node in list(self._letters):
            self.withdraw(node)

    def retire(self, node: int) -> None:
        """Hand its message out no more. If the node is at work on it, its reply is still taken."""
        with self._changed:
            self._letters[node].is_retired = True

    def deliveries(self, node: int) -> int:
        """How often the node was handed its message; 0 once it has given up a retired one."""
        return self._letters[node].deliveries

    def collect(self, seconds: float) -> dict[int, Message]:
        """By node, the replies that are whole. It waits so long for the first."""
        with self._changed:
            self._changed.wait_for(lambda: self._answered, seconds)
            downloads = {node: self._letters[node].reply for node in self._answered}
            for node in downloads:
                self.withdraw(node)
        return {node: _opened(download) for node, download in downloads.items() if download}

    # For the thread that answers the nodes.

    def note_request(self, node: int) -> bool:
        """The node asks for a message. Returns whether there is one."""
        with self._changed:
            if (letter := self._letters.get(node)) is None or node in self._answered:
                return False
            if letter.is_retired:
                letter.deliveries = 0
            return not letter.is_retired

    def take_reply(self, request: PushMessagesRequest) -> PushMessagesResponse:
        node, header = request.node.node_id, request.messages_list[0]
        with self._changed:
            letter = self._letters.get(node)
            is_awaited = letter and letter.id == header.metadata.reply_to_message_id
            if letter is None or not is_awaited or node in self._answered:
                return PushMessagesResponse()
            # Stored anew, since Flower takes only one reply, and the node may have lost its first.
            self._state.delete_messages({letter.id})
            self._state.store_message_ins(letter.header)
            answer = fleet_handlers.push_messages(request, self._state)
            letter.reply = Download(header, request.message_object_trees[0])
            letter.uploads.append((answer.session_id, letter.reply.id))
            self.follow_upload(node)
        return answer

    def follow_upload(self, node: int) -> None:
        with self._changed:
            letter = self._letters.get(node)
            if letter and letter.reply and letter.reply.advance(self._piece):
                self._answered.add(node)
                self._changed.notify()

    def _piece(self, id: str) -> bytes:
        if (content := self._objects.get(id)) is None:
            raise MessageGoneError
        return bytes(content)

    def _hand_out(self, node: int) -> list[Message]:
        with self._changed:
            if not self.note_request(node):
                return []
            self._letters[node].deliveries += 1
            return [self._letters[node].header]


def _opened(download: Download) -> Message:
    try:
        return download.message()
    except Exception:  # the bytes are a stranger's, and may fail in any way
        metadata = Metadata(0, "", 0, 0, "", "", 0, 0, "train")
        return make_message(metadata, error=Error(CLIENT_APP_RAISED, "its reply is unreadable"))
