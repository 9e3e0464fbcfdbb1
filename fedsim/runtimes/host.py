"""A `ClientApp` with the contexts of the Flower nodes that one process serves."""

import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsim.core.errors import InputError, RunError
from fedsim.federation.flower.internals import CLIENT_APP_RAISED
from fedsim.federation.flower.simulated_grid import RUN_ID, detached
from fedsim.federation.node.client_app import build_client_app
from fedsim.federation.node.node import Node
from fedsim.federation.node.setup import NodeSetup


@dataclass(frozen=True)
class Host:
    app: ClientApp
    contexts: dict[int, Context]
    is_users: bool = True
    """A user's mods change the records that they are given, and her apps reuse those they send."""

    @classmethod
    def of_node(cls, node_id: int, setup: NodeSetup, device: torch.device) -> "Host":
        node = Node(setup, device)
        context = Context(RUN_ID, node_id, {}, RecordDict(), {})
        return cls(build_client_app(lambda _: node), {node_id: context}, is_users=False)

    @classmethod
    def of_app(cls, app: ClientApp, contexts: list[Context]) -> "Host":
        return cls(app, {context.node_id: context for context in contexts})

    def handle(self, messages: Iterable[Message]) -> list[Message]:
        return [self._reply(message) for message in messages]

    def _reply(self, message: Message) -> Message:
        try:
            context = self.contexts[message.metadata.dst_node_id]
            if not self.is_users:
                return self.app(message, context)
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
