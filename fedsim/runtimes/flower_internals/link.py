"""Talking to a SuperLink: its registry of nodes, and a run whose ServerApp is this process."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx
import tomli_w
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SubStatus
from flwr.common.serde import fab_to_proto, run_from_proto
from flwr.proto import control_pb2, runtime_pb2
from flwr.serverapp import Grid
from flwr.supercore.constant import NodeStatus, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.fab import Fab
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from fedsim.runtimes.flower_internals.polling import Patience, prepare_clients
from fedsim.runtimes.flower_internals.tasks import Tasks

# A run needs a Flower app bundle. Nobody unpacks this one: both sides run the installed fedsim.
_PROJECT = {
    "project": {"name": "fedsim", "version": "1.0.0", "description": "fedsim", "license": "MIT"},
    "tool": {
        "flwr": {
            "app": {
                "publisher": "fedsim",
                "components": {"serverapp": "fedsim:run", "clientapp": "fedsim:run"},
            }
        }
    },
}


class Presence(NamedTuple):
    node: int
    online: bool
    session: str
    """Changes whenever the node joins anew."""


class Control:
    def __init__(self, address: str, authority: bytes, secret: bytes) -> None:
        prepare_clients()
        self._address, self._authority = address, authority
        self._client = ControlHttpClient.from_server_address(address, False, authority, [])
        self._tasks = Tasks(address, authority, secret, TaskType.SERVER_APP)

    def register(self, public_key: bytes) -> None:
        self._client.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public_key))

    def unregister(self, node: int) -> None:
        self._client.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node))

    def nodes(self) -> dict[bytes, Presence]:
        """The registered nodes by their public keys."""
        return {
            node.public_key: Presence(
                node.node_id, node.status == NodeStatus.ONLINE, node.last_activated_at
            )
            for node in self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
            if node.status != NodeStatus.UNREGISTERED
        }

    @contextmanager
    def run(self, watch: Callable[[], None]) -> Iterator[Grid]:
        """`watch` is called while the grid waits for replies, and may raise to end that."""
        bundle, _ = build_fab_from_files({"pyproject.toml": tomli_w.dumps(_PROJECT).encode()})
        fab = fab_to_proto(Fab(hashlib.sha256(bundle).hexdigest(), bundle, {}))
        run_id = self._client.StartRun(control_pb2.StartRunRequest(fab=fab)).run_id
        while (task := self._tasks.take()) is None or task.run_id != run_id:
            watch()
            time.sleep(0.05)
        grid = _Grid(self._address, root_certificates=self._authority, token=task.token)
        grid.watch, client = watch, grid._runtime_client
        grid._retry_invoker.max_tries = 3
        given = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, run_id
        TaskIdentity.node_id = given.context.node_id
        grid.set_run(run_from_proto(given.run))
        heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
        heartbeat.start()
        try:
            yield grid
        finally:
            grid._retry_invoker.max_tries = 1
            if heartbeat.is_running:
                heartbeat.stop()
            with suppress(httpx.HTTPError):
                client.PushTaskOutput(
                    runtime_pb2.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED)
                )
            grid.close()


class _Grid(HttpGrid):
    watch: Callable[[], None]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        waiting, patience = set(self.push_messages(list(messages))), Patience(0.5)
        replies: list[Message] = []
        while waiting:
            self.watch()
            time.sleep(patience.next_wait())
            replies += self.pull_messages(waiting)
            waiting -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies
