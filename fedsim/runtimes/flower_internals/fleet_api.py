"""The routes that nodes call: Flower's Fleet API, less what they never need, and two of ours.

Flower's own application would add its Control API, which has no authentication, and middleware
that takes many times as long as a handler.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from flwr.proto import fleet_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.error import http_error_translator
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from flwr.superlink.servicer.fleet import fleet_handlers
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fedsim.core.errors import RefusalError
from fedsim.runtimes.flower_internals import fleet
from fedsim.runtimes.flower_internals.link_state import LinkState
from fedsim.runtimes.flower_internals.mailbox import Mailbox
from fedsim.runtimes.superlink.presence import NodeReport

_Handler = Callable[[Request], Awaitable[Response]]


def _admit_nobody(token: str, public_key: bytes) -> None:
    raise RefusalError("the server takes no tokens")


class FleetApi:
    def __init__(self, state: LinkState, mailbox: Mailbox) -> None:
        self._state, self._mailbox = state, mailbox
        self._loop: asyncio.AbstractEventLoop | None = None
        self._bells: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._authorities, self._informed = b"", set[int]()
        self.admit: Callable[[str, bytes], None] = _admit_nobody
        """Takes a token and a public key, and registers the key or raises `RefusalError`."""
        mailbox.on_send = self.wake

    def application(self) -> Starlette:
        handlers: dict[str, _Handler] = {
            fleet.ENROL: self._enrol,
            fleet.REPORT + "/{node:int}": self._report,
            "/v1/fleet/activate-node": self._activate,
            "/v1/fleet/deactivate-node": self._deactivate,
            "/v1/fleet/pull-messages": self._pull_messages,
            "/v1/fleet/pull-object": self._pull_object,
            "/v1/fleet/push-messages": self._push_messages,
            "/v1/fleet/push-object": self._push_object,
        }
        routes = [
            Route(path, partial(http_error_translator, call_next=handler), methods=["POST"])
            for path, handler in handlers.items()
        ]
        application = Starlette(routes=routes)
        application.state.linkstate_factory = SimpleNamespace(state=lambda: self._state)
        return application

    def wake(self, node: int) -> None:
        """From any thread: answer the request in which this node waits for a message."""
        if self._loop is not None:
            self._loop.call_soon_threadsafe(lambda: self._bells[node].set())

    def announce(self, authorities: bytes) -> None:
        """Every node is to learn of these certificate authorities."""
        if authorities != self._authorities:
            self._authorities = authorities
            self.release_all()

    def release_all(self) -> None:
        """Hold no node's request until it has reported again."""
        self._informed = set()
        for node in list(self._bells):
            self.wake(node)

    async def _enrol(self, request: Request) -> Response:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            self.admit(token, await request.body())
        except RefusalError as refusal:
            return Response(str(refusal), 403)
        return Response()

    async def _report(self, request: Request) -> Response:
        node = request.state.protobuf_request = Node(node_id=request.path_params["node"])
        authenticate_node(request)
        report = NodeReport.model_validate_json(await request.body())
        self._state.hear(node.node_id, report)
        self._informed.add(node.node_id)
        is_known = report.authorities == fleet.digest_of(self._authorities)
        return Response(b"" if is_known else self._authorities)

    async def _activate(self, request: Request) -> Response:
        asked = await _authenticated(request, fleet_pb2.ActivateNodeRequest)
        if self._state.get_node_id_by_public_key(asked.public_key) is None:
            return Response(status_code=fleet.UNKNOWN_KEY)
        return _answer(fleet_handlers.activate_node(asked, self._state))

    async def _deactivate(self, request: Request) -> Response:
        asked = await _authenticated(request, fleet_pb2.DeactivateNodeRequest)
        return _answer(fleet_handlers.deactivate_node(asked, self._state))

    async def _pull_messages(self, request: Request) -> Response:
        """It is held until there is a message, so that an idle node need not ask often."""
        asked = await self._of_a_node(request, fleet_pb2.PullMessagesRequest)
        node, self._loop = asked.node.node_id, asyncio.get_running_loop()
        seconds = int(request.headers.get("prefer", "0").removeprefix("wait="))
        self._bells[node].clear()
        if not self._mailbox.note_request(node) and node in self._informed:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._bells[node].wait(), min(seconds, fleet.LONGEST_WAIT))
        if node not in self._informed:
            return Response(status_code=fleet.REPORT_FIRST)
        return _answer(fleet_handlers.pull_messages(asked, self._state, self._state.object_store))

    async def _pull_object(self, request: Request) -> Response:
        asked = await self._of_a_node(request, message_pb2.PullObjectRequest)
        return _answer(fleet_handlers.pull_object(asked, self._state))

    async def _push_messages(self, request: Request) -> Response:
        asked = await self._of_a_node(request, fleet_pb2.PushMessagesRequest)
        return _answer(self._mailbox.take_reply(asked))

    async def _push_object(self, request: Request) -> Response:
        asked = await self._of_a_node(request, message_pb2.PushObjectRequest)
        answer = fleet_handlers.push_object(asked, self._state)
        self._mailbox.follow_upload(asked.node.node_id)
        return _answer(answer)

    async def _of_a_node(self, request: Request, kind: Any) -> Any:
        asked = await _authenticated(request, kind)
        self._state.hear(asked.node.node_id)
        return asked


async def _authenticated(request: Request, kind: Any) -> Any:
    request.state.protobuf_request = kind.FromString(await request.body())
    authenticate_node(request)
    return request.state.protobuf_request


def _answer(message: Any) -> Response:
    return Response(message.SerializeToString())
