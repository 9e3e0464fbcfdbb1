"""A client's side of one secure aggregation. Its secrets are never written down."""

import hashlib
import os
from collections.abc import Collection

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from numpy.typing import NDArray

from fedsim.core.errors import RunError
from fedsim.federation.stages.secure import masks, protocol, shamir
from fedsim.federation.stages.secure.masks import Residues


class ProtocolError(RunError):
    """A request that is out of step, or that would reveal too much."""


class Participant:
    """It sends y = x + PRG(b) + sum_{j < i} PRG(s_ij) - sum_{j > i} PRG(s_ij) mod 2^64.

    The server can take off PRG(b) for a client that sent its y, and the pairwise masks for one that
    did not. With both it could read x, so a participant answers for only one list of survivors.
    """

    def __init__(self, client: int, session: int) -> None:
        self._client, self.session = client, session
        self._masking, self._sealing = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        self._seed = os.urandom(shamir.SECRET_BYTES)
        self.keys = protocol.PublicKeys(
            masking=self._masking.public_key().public_bytes_raw(),
            sealing=self._sealing.public_key().public_bytes_raw(),
            seed_digest=hashlib.sha256(self._seed).digest(),
        )
        self._shared: tuple[protocol.Share, protocol.SealedShares] | None = None
        self._ciphers: dict[int, ChaCha20Poly1305] = {}
        self._peers: frozenset[int] | None = None
        self._survivors: frozenset[int] | None = None

    def share(self, request: protocol.Share) -> protocol.SealedShares:
        if self._shared is None:
            _require(request.keys.get(self._client) == self.keys, "the cohort lacks its keys")
            threshold = protocol.threshold_of(len(request.keys))
            seeds, keys = (
                shamir.split(secret, threshold, request.keys)
                for secret in (self._seed, self._masking.private_bytes_raw())
            )
            self._ciphers = {
                peer: ChaCha20Poly1305(masks.agreed_key(self._sealing, public.sealing, b"shares"))
                for peer, public in request.keys.items()
            }
            sealed = {
                peer: cipher.encrypt(_nonce(self._client), seeds[peer] + keys[peer], None)
                for peer, cipher in self._ciphers.items()
            }
            self._shared = request, protocol.SealedShares(by_holder=sealed)
        _require(request == self._shared[0], "it has shared its secrets with another cohort")
        return self._shared[1]

    def mask(self, values: NDArray[np.float64], weight: int, peers: Collection[int]) -> Residues:
        """`peers` are those that have shared their secrets."""
        if self._shared is None or self._peers is not None:
            raise ProtocolError("it has no unused masks")
        keys, total = self._shared[0].keys, self._shared[0].total_weight
        self._peers = self._majority(frozenset(peers), keys)
        _require(weight <= total, "its weight is more than the cohort's")
        public = {peer: keys[peer].masking for peer in self._peers}
        masked = masks.pairwise_masks(self._client, self._masking, public, len(values))
        return (
            masked + masks.expand(self._seed, len(values)) + masks.quantise(values, weight / total)
        )

    def unmask(self, request: protocol.Unmask) -> protocol.RevealedShares:
        if self._peers is None:
            raise ProtocolError("it has sent no masked update")
        survivors = self._majority(request.survivors, self._peers)
        _require(self._survivors in (None, survivors), "it has answered for other survivors")
        self._survivors, revealed = survivors, {}
        for owner in self._peers:
            both = self._ciphers[owner].decrypt(_nonce(owner), request.by_owner[owner], None)
            seed, key = both[: shamir.SHARE_BYTES], both[shamir.SHARE_BYTES :]
            revealed[owner] = seed if owner in survivors else key
        return protocol.RevealedShares(by_owner=revealed)

    def _majority(self, clients: frozenset[int], among: Collection[int]) -> frozenset[int]:
        _require(self._client in clients and clients.issubset(among), "the clients do not fit")
        _require(len(clients) >= protocol.threshold_of(len(self._ciphers)), "too few are left")
        return clients


def answer(participants: dict[int, Participant], client: int, question: bytes) -> bytes:
    """A new session ends the client's last. A repeated question gets the same answer."""
    request = protocol.QUESTION.validate_json(question)
    if isinstance(request, protocol.Advertise):
        if client not in participants or participants[client].session != request.session:
            participants[client] = Participant(client, request.session)
        return participants[client].keys.to_bytes()
    own = in_session(participants, client, request.session)
    return (
        own.share(request) if isinstance(request, protocol.Share) else own.unmask(request)
    ).to_bytes()


def in_session(participants: dict[int, Participant], client: int, session: int) -> Participant:
    own = participants.get(client)
    if own is None or own.session != session:
        raise ProtocolError("it does not have this round's keys, as after a restart")
    return own


def _nonce(sender: int) -> bytes:
    """A pair's key seals one message in each direction."""
    return sender.to_bytes(12)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ProtocolError(otherwise)
