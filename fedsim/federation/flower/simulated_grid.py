"""What Flower's `Grid` needs beyond delivering messages, for grids that have no SuperLink."""

import copy
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from flwr.app import ArrayRecord, Error, Message, RecordDict
from flwr.serverapp import Grid

from fedsim.federation.flower.internals import NODE_UNAVAILABLE, Run, begin_run, set_message_id

RUN_ID = 1
FIRST_NODE_ID = 2  # Flower reserves 0 and 1


class SimulatedGrid(Grid):
    """Pushed messages are delivered together, when a reply is first asked for."""

    def __init__(self, node_ids: Iterable[int], copies_messages: bool = True) -> None:
        """Messages need no copying if their sender leaves them alone, as fedsim's own does."""
        self._copies_messages = copies_messages
        self._run = begin_run(RUN_ID)
        self._node_ids = dict.fromkeys(node_ids)
        self._numbers = count(1)
        self._waiting: list[Message] = []
        self._replies: dict[str, Message] = {}
        self._lock = threading.RLock()  # Flower's older servers send from a thread for each client
        self.observer: Callable[[list[Message], list[Message]], None] | None = None
        """Is shown the messages of each delivery, and their replies."""

    @abstractmethod
    def deliver(self, messages: list[Message]) -> Iterable[Message]:
        """A reply to each message, in any order."""

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self._node_ids)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = list(messages)
        copies: dict[int, Any] = {}
        for message in pushed:
            set_message_id(message, str(next(self._numbers)))
            if message.metadata.dst_node_id in self._node_ids:
                self._waiting.append(
                    detached(message, copies) if self._copies_messages else message
                )
            else:
                reply = Message(Error(NODE_UNAVAILABLE, "no such node"), reply_to=message)
                self._replies[message.metadata.message_id] = reply
        return [message.metadata.message_id for message in pushed]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        waiting, self._waiting = self._waiting, []
        replies = list(self.deliver(waiting))
        if self.observer is not None:
            self.observer(waiting, replies)
        self._replies |= {reply.metadata.reply_to_message_id: reply for reply in replies}
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Waits for every reply: a result that depended on timing could not be repeated."""
        with self._lock:
            return self.pull_messages(self.push_messages(messages))


def detached(message: Message, copies: dict[int, Any]) -> Message:
    """A message that shares only immutable bytes with `message`, as one sent over a wire would.

    Messages that are given the same `copies` go on sharing the records that they shared before.
    """
    if not message.has_content():
        return message
    for record in message.content.values():
        if id(record) not in copies and isinstance(record, ArrayRecord):
            copies[id(record)] = ArrayRecord({n: copy.copy(array) for n, array in record.items()})
        elif id(record) not in copies:
            copies[id(record)] = copy.deepcopy(record)
    other = copy.copy(message)
    other.content = RecordDict({n: copies[id(record)] for n, record in message.content.items()})
    return other
