"""Flower's messages as pieces named by their hashes, which travel one at a time."""

import secrets
from collections.abc import Callable, Mapping, Set
from typing import Any

from flwr.app import Message, RecordDict
from flwr.app.message import array
from flwr.app.message.message import remove_content_from_message
from flwr.common import serde
from flwr.proto import recorddict_pb2
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable import inflatable_object as inflatable
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedsim.federation.flower.internals import set_message_id

# A cut costs one piece, and a slow link carries one well within a request's time limit.
_PIECE_BYTES = 256 * 2**10


class MessageGoneError(Exception):
    """The SuperLink no longer has the message, or does not want it."""


def use_small_pieces() -> None:
    vars(array)["FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE"] = _PIECE_BYTES


class Download:
    def __init__(self, header: Any, tree: Any, known: Mapping[str, bytes] = {}) -> None:
        """`known` may have pieces from an earlier message or try."""
        self._header, self.id = header, str(tree.object_id)
        self.is_in_pieces = bool(tree.children)
        nodes = inflatable.iterate_object_tree(tree) if self.is_in_pieces else ()
        ids = dict.fromkeys(node.object_id for node in nodes)
        self.contents = {id: known[id] for id in ids if id in known}
        self._missing = [id for id in reversed(ids) if id not in known]

    def advance(self, pull: Callable[[str], bytes]) -> bool:
        """Whether it is whole. `pull` gives no bytes for a piece that is yet to be uploaded."""
        while self._missing and (content := pull(self._missing[-1])):
            self.contents[self._missing.pop()] = content
        return not self._missing

    def message(self) -> Message:
        if not self.is_in_pieces:
            return serde.message_from_proto(self._header)
        message = inflate_object_from_contents(self.id, self.contents, keep_object_contents=True)
        if not isinstance(message, Message):
            raise MessageGoneError
        set_message_id(message, self.id)
        return message


class Upload:
    """A message that fits into one piece travels in its header, and so in one request."""

    def __init__(self, message: Message) -> None:
        records = message.content.array_records.values() if message.has_content() else ()
        self.header_bytes = sum(len(own.data) for record in records for own in record.values())
        if self.header_bytes <= _PIECE_BYTES:
            set_message_id(message, id := secrets.token_hex(32))
            self.header, self.tree, self._objects = message, ObjectTree(object_id=id), {}
            return
        with inflatable.no_object_id_recompute():
            set_message_id(message, message.object_id)
            self.header, self.header_bytes = remove_content_from_message(message), 0
            self.tree = inflatable.get_object_tree(message)
            self._objects = inflatable.get_all_nested_objects(message)

    @property
    def pieces(self) -> Set[str]:
        return self._objects.keys()

    def content(self, id: str) -> bytes:
        with inflatable.no_object_id_recompute():
            return self._objects[id].deflate()


def to_bytes(content: RecordDict) -> bytes:
    return bytes(serde.recorddict_to_proto(content).SerializeToString())


def from_bytes(stored: bytes) -> RecordDict:
    return serde.recorddict_from_proto(recorddict_pb2.RecordDict.FromString(stored))
