"""Taking tasks as Flower's SuperExec does, but to do them in this process.

The SuperExec would start a new process for every message, and run whatever code the server sent.
"""

import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from flwr.app import Context, Message
from flwr.common.constant import SubStatus
from flwr.common.serde import context_from_proto
from flwr.proto import runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable import inflatable_protobuf_utils as transport
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import push_message, push_task_output

from fedsim.federation.flower.internals import set_message_id
from fedsim.runtimes.flower_internals.polling import prepare_clients

_TRIES_FOR_THE_MESSAGE = 250


class Task(NamedTuple):
    run_id: int
    token: str


class Tasks:
    def __init__(
        self, address: str, authority: bytes | None, secret: bytes, kind: str = TaskType.CLIENT_APP
    ) -> None:
        prepare_clients()
        self._address, self._kind = address, kind
        proof = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._client = RuntimeHttpClient.from_server_address(
            address, authority is None, authority, [proof]
        )

    def take(self) -> Task | None:
        found = self._client.AcquireTask(
            runtime_pb2.AcquireTaskRequest(supported_task_types=[self._kind])
        )
        return Task(found.task.run_id, found.token) if found.token else None

    def answer(self, task: Task, handle: Callable[[Message, Context], Message]) -> None:
        """Fetch a SuperNode's message, and give it the reply. The run's bundle is not touched."""
        proof = RuntimeTokenHttpInterceptor(task.token)
        with closing(
            RuntimeHttpClient.from_server_address(self._address, True, None, [proof])
        ) as client:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
            heartbeat.start()
            try:
                given = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
                context = context_from_proto(given.context)
                push_message(client, handle(_pull_message(client, context), context), context)
            finally:
                if heartbeat.is_running:
                    heartbeat.stop()
            push_task_output(client, None, SubStatus.COMPLETED, "")


def _pull_message(client: RuntimeHttpClient, context: Context) -> Message:
    # The SuperNode announces a task just before it stores the message.
    for _ in range(_TRIES_FOR_THE_MESSAGE):
        if trees := client.PullMessages(runtime_pb2.PullAppMessagesRequest()).message_object_trees:
            node, run = Node(node_id=context.node_id), context.run_id
            message = pull_and_inflate_object_from_tree(
                trees[0],
                transport.make_pull_object_fn_protobuf(client.PullObject, node, run),
                transport.make_confirm_message_received_fn_protobuf(
                    client.ConfirmMessageReceived, node, run
                ),
                return_type=Message,
            )
            set_message_id(message, trees[0].object_id)
            return message
        time.sleep(0.02)
    raise ConnectionError("the SuperNode announced a message and did not deliver it")
