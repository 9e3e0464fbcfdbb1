"""A `ClientApp` with the contexts of the Flower nodes that one process serves."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsim.federation.client_app import build_client_app
from fedsim.federation.flower_private import CLIENT_APP_RAISED
from fedsim.federation.node import Node, NodeSetup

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

    def handle(self, messages: Iterable[Message]) -> list[Message]:
        return [self._reply(message) for message in messages]

    def _reply(self, message: Message) -> Message:
        try:
            return self.app(message, self.contexts[message.metadata.dst_node_id])
        except Exception:
            return Message(Error(CLIENT_APP_RAISED, traceback.format_exc()), reply_to=message)
