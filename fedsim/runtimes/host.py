"""A `ClientApp` with the contexts of the Flower nodes that one process serves."""

import copy
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from flwr.app import ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsim.errors import InputError, RunError
from fedsim.flower_internals import CLIENT_APP_RAISED
from fedsim.node.client_app import build_client_app
from fedsim.node.node import Node, NodeSetup

RUN_ID = 1
FIRST_NODE_ID = 2  # Flower reserves 0 and 1


@dataclass(frozen=True)
class Host:
    app: ClientApp
    contexts: dict[int, Context]

    @classmethod
    def of_node(cls, node_id: int, setup: NodeSetup, device: torch.device) -> "Host":
        node = Node(setup, device)
        context = Context(RUN_ID, node_id, {}, RecordDict(), {})
        return cls(build_client_app(lambda _: node), {node_id: context})

    @classmethod
    def of_app(cls, app: ClientApp, contexts: list[Context]) -> "Host":
        return cls(app, {context.node_id: context for context in contexts})

    def handle(self, messages: Iterable[Message]) -> list[Message]:
        return [self._reply(message) for message in messages]

    def _reply(self, message: Message) -> Message:
        try:
            # Mods change the records that they are given, and apps reuse the ones that they send.
            context = self.contexts[message.metadata.dst_node_id]
            return detached(self.app(detached(message, {}), context), {})
        except (InputError, RunError) as error:
            return Message(Error(CLIENT_APP_RAISED, str(error)), reply_to=message)
        except Exception:
            return Message(Error(CLIENT_APP_RAISED, traceback.format_exc()), reply_to=message)


class Hosting(Protocol):
    """How an app's nodes are spread over however many workers a runtime starts."""

    def nodes(self, worker: int, workers: int) -> list[int]: ...

    def recipe(self, worker: int, workers: int) -> Callable[[], Host]:
        """A function that is sent to the worker, and builds its host there."""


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
