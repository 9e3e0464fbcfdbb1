"""A device's last reply, so that a message that comes twice is worked on once."""

from contextlib import suppress
from pathlib import Path

from flwr.app import ConfigRecord, RecordDict

from fedsim.core.storage.atomic import write_atomically
from fedsim.runtimes.flower_internals.objects import from_bytes, to_bytes

EXCHANGE = "exchange"
"""The record with the id that all copies of a message share."""


class ReplyStore:
    """On disk before the reply leaves. Training again would draw new noise or reuse a mask."""

    def __init__(self, state: Path) -> None:
        self._path = state / "last-reply.bin"
        self._last: RecordDict | None = None
        with suppress(Exception):  # without it, the message is only worked on again
            self._last = from_bytes(self._path.read_bytes())

    def find(self, message: RecordDict) -> RecordDict | None:
        last, id = self._last, message.get(EXCHANGE)
        return last if id and last is not None and last.get(EXCHANGE) == id else None

    def keep(self, message: RecordDict, reply: RecordDict) -> None:
        if isinstance(id := message.get(EXCHANGE), ConfigRecord):
            reply[EXCHANGE] = id
            write_atomically(self._path, to_bytes(reply))
            self._last = reply
