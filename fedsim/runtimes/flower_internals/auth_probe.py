"""Asking a SuperLink whether it would let a node in, since a SuperNode does not say why not."""

from contextlib import suppress

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.proto import fleet_pb2
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsim.runtimes.flower_internals.polling import prepare_clients


def is_registered(
    address: str, authority: bytes, key: EllipticCurvePrivateKey, former_node: int | None
) -> bool:
    """Raises httpx's errors if there is no answer either way.

    `former_node` is signed off: after a crash it would count as online, and be refused, for 60 s.
    """
    prepare_clients()
    proof = NodeAuthHttpInterceptor(key, key.public_key())
    with FleetHttpClient.from_server_address(address, False, authority, [proof]) as client:
        if former_node is not None:
            with suppress(httpx.HTTPStatusError):
                client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=former_node))
        # No interval is valid, and the key is looked up first: so this activates nothing.
        public_key = public_key_to_bytes(key.public_key())
        try:
            client.ActivateNode(fleet_pb2.ActivateNodeRequest(public_key=public_key))
        except httpx.HTTPStatusError as error:
            answer = FlowerError.from_json(error.response.text)
            if answer and answer.code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
                return False
            if not answer or answer.code != ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
                raise
    return True
