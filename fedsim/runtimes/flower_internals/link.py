"""Talking to a SuperLink: its registry of nodes, and a run whose ServerApp is this process."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import httpx
import tomli_w
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import HEARTBEAT_PATIENCE, SubStatus
from flwr.common.serde import fab_to_proto, run_from_proto
from flwr.proto import control_pb2, runtime_pb2
from flwr.serverapp import Grid
from flwr.supercore.constant import NodeStatus, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.fab import Fab
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from fedsim.runtimes.flower_internals.mailbox import Letter, Mailbox
from fedsim.runtimes.flower_internals.objects import prepare_clients
from fedsim.runtimes.superlink.polling import Patience

_SILENT_SECONDS = 60  # after which a node counts as offline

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
    """Changes whenever the node says that it holds no message."""
    heard: float | None
    """When, in seconds since 1970. None if not since the SuperLink began."""


def _presence(node: Any) -> Presence:
    if node.status != NodeStatus.ONLINE:
        return Presence(node.node_id, False, "", node.online_until or None)
    heard = node.online_until - HEARTBEAT_PATIENCE * node.heartbeat_interval
    is_online = time.time() - heard < _SILENT_SECONDS
    return Presence(node.node_id, is_online, node.last_activated_at, heard)


class Control:
    def __init__(self, address: str, authority: bytes, secret: bytes) -> None:
        prepare_clients()
        self._address, self._authority = address, authority
        self._client = ControlHttpClient.from_server_address(address, False, authority, [])
        # The run's task is taken here as Flower's SuperExec would, which starts a process for it.
        proof = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._tasks = RuntimeHttpClient.from_server_address(address, False, authority, [proof])

    def close(self) -> None:
        """The SuperLink does not end while a connection to it is open."""
        self._client.close()
        self._tasks.close()

    def register(self, public_key: bytes) -> None:
        self._client.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public_key))

    def unregister(self, node: int) -> None:
        self._client.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node))

    def nodes(self) -> dict[bytes, Presence]:
        """The registered nodes by their public keys."""
        return {
            node.public_key: _presence(node)
            for node in self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
            if node.status != NodeStatus.UNREGISTERED
        }

    @contextmanager
    def run(self, watch: Callable[[], None]) -> Iterator[Grid]:
        """`watch` is called while the grid waits for replies, and may raise to end that."""
        bundle, _ = build_fab_from_files({"pyproject.toml": tomli_w.dumps(_PROJECT).encode()})
        fab = fab_to_proto(Fab(hashlib.sha256(bundle).hexdigest(), bundle, {}))
        run_id = self._client.StartRun(control_pb2.StartRunRequest(fab=fab)).run_id
        wanted = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        while not (task := self._tasks.AcquireTask(wanted)).token or task.task.run_id != run_id:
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
        mailbox, patience, replies = Mailbox(self), Patience(0.5), list[Message]()
        waiting = [Letter([id]) for id in self.push_messages(list(messages))]
        while waiting:
            self.watch()
            time.sleep(patience.next_wait())
            replies += mailbox.collect(waiting).values()
            for letter in [letter for letter in waiting if letter.is_spent]:
                mailbox.close(letter)
                waiting.remove(letter)
        return replies
