"""A SuperNode's calls of the SuperLink. Each is one try, and raises httpx's errors."""

import hashlib
import ssl
from base64 import b64encode
from datetime import UTC, datetime
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common import serde
from flwr.common.constant import HEARTBEAT_MAX_INTERVAL, TIMESTAMP_HEADER
from flwr.proto import fleet_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message

from fedsim.core.errors import RefusalError
from fedsim.runtimes.flower_internals.objects import (
    Download,
    MessageGoneError,
    Upload,
    use_small_pieces,
)
from fedsim.runtimes.superlink.presence import NodeReport

ENROL, REPORT = "/v1/fedsim/enrol", "/v1/fedsim/report"
UNKNOWN_KEY = 410
"""Not 403, which a proxy on the way may send, and which must not stop a device for good."""
REPORT_FIRST = 428
"""The status by which the server asks for a report, because it has news for the node."""
REQUEST_SECONDS = 10.0
LONGEST_WAIT = 50
"""For a message. It is under the minute after which proxies and routers drop a quiet connection."""
_CONNECT_SECONDS = 5.0


class UnknownKeyError(Exception):
    """The SuperLink has no node with this key."""


def digest_of(authorities: bytes) -> str:
    return hashlib.sha256(authorities).hexdigest()[:16]


class Fleet:
    def __init__(self, address: str, authorities: bytes, key: EllipticCurvePrivateKey) -> None:
        use_small_pieces()
        self._key, self._public_key = key, public_key_to_bytes(key.public_key())
        self._client = httpx.Client(
            base_url=f"https://{address}",
            verify=ssl.create_default_context(cadata=authorities.decode("ascii")),
            limits=httpx.Limits(keepalive_expiry=LONGEST_WAIT),
            mounts={"all://127.0.0.1": None, "all://localhost": None},  # these need no proxy
        )
        self._client.headers.clear()  # an idle node's traffic is nearly all headers

    def close(self) -> None:
        self._client.close()

    def enrol(self, token: str) -> None:
        """Have this node's key registered. Raises `RefusalError` with the server's reason."""
        proof = {"authorization": f"Bearer {token}"}
        answer = self._client.post(
            ENROL, content=self._public_key, headers=proof, timeout=REQUEST_SECONDS
        )
        if answer.status_code == httpx.codes.FORBIDDEN:
            raise RefusalError(answer.text)
        answer.raise_for_status()

    def activate(self) -> int:
        """Returns the node's id."""
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=HEARTBEAT_MAX_INTERVAL
        )
        try:
            answer = self._call("activate-node", request)
        except httpx.HTTPStatusError as error:
            if error.response.status_code == UNKNOWN_KEY:
                raise UnknownKeyError from error
            raise
        return int(fleet_pb2.ActivateNodeResponse.FromString(answer).node_id)

    def deactivate(self, node: int) -> None:
        self._call("deactivate-node", fleet_pb2.DeactivateNodeRequest(node_id=node), seconds=2)

    def report(self, node: int, report: NodeReport) -> bytes:
        """Returns the server's certificate authorities, if they are not those of the report."""
        content = report.model_dump_json(exclude_defaults=True).encode()
        return self._post(f"{REPORT}/{node}", content, REQUEST_SECONDS, {})

    def next_message(
        self, node: int, known: dict[str, bytes], wait: int
    ) -> tuple[int, Download] | None:
        """Its run, and its pieces to pull. The server answers within `wait` seconds."""
        request = fleet_pb2.PullMessagesRequest(node=Node(node_id=node))
        answer = self._call(
            "pull-messages", request, wait + _CONNECT_SECONDS, prefer=f"wait={wait}"
        )
        found = fleet_pb2.PullMessagesResponse.FromString(answer)
        if not found.messages_list:
            return None
        header = found.messages_list[0]
        return header.metadata.run_id, Download(header, found.message_object_trees[0], known)

    def pull_object(self, node: int, run: int, id: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=Node(node_id=node), run_id=run, object_id=id)
        found = message_pb2.PullObjectResponse.FromString(self._call("pull-object", request))
        if not found.object_available:  # the server stores a message whole, so it is withdrawn
            raise MessageGoneError
        return bytes(found.object_content)

    def announce(self, node: int, reply: Upload, seconds: float) -> tuple[str, list[str]]:
        """The session of the upload, and the pieces that the SuperLink lacks."""
        request = fleet_pb2.PushMessagesRequest(
            node=Node(node_id=node),
            messages_list=[serde.message_to_proto(reply.header)],
            message_object_trees=[reply.tree],
        )
        answer = self._call("push-messages", request, seconds)
        accepted = fleet_pb2.PushMessagesResponse.FromString(answer)
        missing = dict.fromkeys(accepted.objects_to_push)
        return accepted.session_id, [id for id in missing if id in reply.pieces]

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
        self._call("push-object", request, seconds)

    def _call(
        self, name: str, request: Any, seconds: float = REQUEST_SECONDS, **headers: str
    ) -> bytes:
        return self._post(f"/v1/fleet/{name}", request.SerializeToString(), seconds, headers)

    def _post(self, route: str, content: bytes, seconds: float, headers: dict[str, str]) -> bytes:
        """Flower's node authentication: the key signs the time."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        proof = {
            FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(self._public_key).decode(),
            FLEET_HTTP_SIGNATURE_HEADER: b64encode(sign_message(self._key, now.encode())).decode(),
            TIMESTAMP_HEADER: now,
        }
        limit = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        answer = self._client.post(route, content=content, headers=proof | headers, timeout=limit)
        return answer.raise_for_status().content
