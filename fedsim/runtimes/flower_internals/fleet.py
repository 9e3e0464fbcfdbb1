"""A SuperNode's calls of the SuperLink's Fleet API. Each is one try, and raises httpx's errors."""

import ssl
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import HEARTBEAT_MAX_INTERVAL
from flwr.proto import fleet_pb2, message_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsim.runtimes.flower_internals.objects import Download, Upload, prepare_clients

REQUEST_SECONDS = 10.0
_CONNECT_SECONDS = 5.0
# The SuperLink discards the messages of a node that misses two heartbeats. With the longest
# interval it keeps them for an hour, and the server judges for itself who is online.
_INTERVAL = HEARTBEAT_MAX_INTERVAL


class UnknownKeyError(Exception):
    """The SuperLink has no node with this key."""


class Fleet:
    def __init__(self, address: str, authorities: bytes, key: EllipticCurvePrivateKey) -> None:
        prepare_clients()
        self._url, self._key = f"https://{address}", key
        trust = ssl.create_default_context(cadata=authorities.decode("ascii"))
        proof = NodeAuthHttpInterceptor(key, key.public_key())
        self._client = FleetHttpClient(self._url, interceptors=[proof], verify=trust)
        self._limit(REQUEST_SECONDS)

    def close(self) -> None:
        self._client.close()

    def activate(self) -> int:
        """Begin a new session, and return the node's id."""
        key = public_key_to_bytes(self._key.public_key())
        request = fleet_pb2.ActivateNodeRequest(public_key=key, heartbeat_interval=_INTERVAL)
        try:
            return int(self._client.ActivateNode(request).node_id)
        except httpx.HTTPStatusError as error:
            answer = FlowerError.from_json(error.response.text)
            if answer and answer.code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
                raise UnknownKeyError from error
            raise

    def deactivate(self, node: int) -> None:
        self._limit(2)
        self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node))

    def heartbeat(self, node: int) -> None:
        request = SendNodeHeartbeatRequest(node=Node(node_id=node), heartbeat_interval=_INTERVAL)
        self._client.SendNodeHeartbeat(request)

    def get(self, route: str) -> bytes:
        return self._client._client.get(self._url + route).raise_for_status().content

    def next_message(self, node: int, known: dict[str, bytes]) -> tuple[int, Download] | None:
        """Its run, and its objects to pull. The SuperLink hands a message out only once."""
        found = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=Node(node_id=node)))
        if not found.messages_list:
            return None
        run = found.messages_list[0].metadata.run_id
        return run, Download(found.message_object_trees[0], known)

    def pull_object(self, node: int, run: int, id: str) -> Any:
        request = message_pb2.PullObjectRequest(node=Node(node_id=node), run_id=run, object_id=id)
        return self._client.PullObject(request)

    def announce(self, node: int, reply: Upload) -> tuple[str, list[str]]:
        """The session of the upload, and the objects that the SuperLink lacks."""
        request = fleet_pb2.PushMessagesRequest(
            node=Node(node_id=node), messages_list=[reply.header], message_object_trees=[reply.tree]
        )
        answer = self._client.PushMessages(request)
        return answer.session_id, list(dict.fromkeys(answer.objects_to_push))

    def push_object(
        self, node: int, run: int, session: str, id: str, content: bytes, seconds: float
    ) -> None:
        request = message_pb2.PushObjectRequest(
            node=Node(node_id=node),
            run_id=run,
            session_id=session,
            object_id=id,
            object_content=content,
        )
        self._limit(seconds)
        try:
            self._client.PushObject(request)
        finally:
            self._limit(REQUEST_SECONDS)

    def _limit(self, seconds: float) -> None:
        self._client._client.timeout = httpx.Timeout(
            seconds, connect=min(seconds, _CONNECT_SECONDS)
        )
