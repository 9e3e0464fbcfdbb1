"""Flower's messages as objects named by their hashes, which travel one at a time."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Message, RecordDict
from flwr.app.message import array
from flwr.app.message.message import remove_content_from_message
from flwr.common import serde
from flwr.proto import recorddict_pb2
from flwr.supercore.inflatable import inflatable_object as inflatable
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedsim.federation.flower.internals import set_message_id

# A cut costs one piece, and a slow link carries one well within a request's time limit.
_PIECE_BYTES = 256 * 2**10


class MessageGoneError(Exception):
    """The SuperLink no longer has the message, or does not want it."""


def prepare_clients() -> None:
    """Cut arrays into small pieces, and reach loopback with no proxy."""
    vars(array)["FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE"] = _PIECE_BYTES
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    if "127.0.0.1" not in exempt and exempt != "*":
        os.environ["no_proxy"] = f"{exempt},127.0.0.1"


@dataclass
class Download:
    tree: Any
    contents: dict[str, bytes] = field(default_factory=dict)
    """It may begin with those of an earlier try."""

    def __post_init__(self) -> None:
        ids = dict.fromkeys(node.object_id for node in inflatable.iterate_object_tree(self.tree))
        self.contents = {id: content for id, content in self.contents.items() if id in ids}
        self._missing = [id for id in reversed(ids) if id not in self.contents]

    @property
    def id(self) -> str:
        return str(self.tree.object_id)

    def advance(self, pull: Callable[[str], Any]) -> Message | None:
        """Pull what the sender has uploaded so far. Returns the message once it is whole."""
        while self._missing:
            found = pull(self._missing[-1])
            if not found.object_found:
                raise MessageGoneError
            if not found.object_available:
                return None
            self.contents[self._missing.pop()] = found.object_content
        message = inflate_object_from_contents(self.id, self.contents, keep_object_contents=True)
        if not isinstance(message, Message):
            raise MessageGoneError
        set_message_id(message, self.id)
        return message


class Upload:
    def __init__(self, message: Message) -> None:
        with inflatable.no_object_id_recompute():
            set_message_id(message, message.object_id)
            self.header = serde.message_to_proto(remove_content_from_message(message))
            self.tree = inflatable.get_object_tree(message)
            self._objects = inflatable.get_all_nested_objects(message)

    def content(self, id: str) -> bytes:
        with inflatable.no_object_id_recompute():
            return self._objects[id].deflate()


def to_bytes(content: RecordDict) -> bytes:
    return bytes(serde.recorddict_to_proto(content).SerializeToString())


def from_bytes(stored: bytes) -> RecordDict:
    return serde.recorddict_from_proto(recorddict_pb2.RecordDict.FromString(stored))
