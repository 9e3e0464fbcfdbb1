"""A client's side of secure aggregation."""

import hashlib
import os
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from numpy.typing import NDArray

from fedsim.core.errors import RefusalError, RunError
from fedsim.core.storage.atomic import write_atomically
from fedsim.federation.stages.secure import masks, protocol, shamir
from fedsim.federation.stages.secure.fixed_point import Residues, Ring

_LACKS_KEYS = "it does not have this round's keys, as after a restart"


class ProtocolError(RunError):
    """A request that is out of step, or that would reveal too much."""


class ShareHolder(protocol.Text):
    """What is left of a participant that has masked: the means to open its shares of the secrets.

    The server can take off PRG(b) for a client that sent its y, and the pairwise masks for one that
    did not. With both it could read x, so a holder answers for only one list of survivors.
    """

    session: int
    threshold: int
    sealing_keys: dict[int, bytes]
    """By the shares' owner."""
    survivors: frozenset[int] | None = None

    def bound_to(self, client: int, survivors: frozenset[int]) -> "ShareHolder":
        _require_majority(client, survivors, self.sealing_keys, self.threshold)
        _require(self.survivors in (None, survivors), "it has answered for other survivors")
        return self.model_copy(update={"survivors": survivors})

    def reveal(self, sealed: dict[int, bytes]) -> protocol.RevealedShares:
        assert self.survivors is not None
        revealed = {}
        for owner, sealing_key in self.sealing_keys.items():
            both = ChaCha20Poly1305(sealing_key).decrypt(_nonce(owner), sealed[owner], None)
            seed, key = both[: shamir.SHARE_BYTES], both[shamir.SHARE_BYTES :]
            revealed[owner] = seed if owner in self.survivors else key
        return protocol.RevealedShares(by_owner=revealed)


class Participant:
    """It sends y = x + PRG(b) + sum_{j < i} PRG(s_ij) - sum_{j > i} PRG(s_ij), once.

    Its seed b and its masking key are never written down.
    """

    def __init__(self, client: int, session: int, min_cohort: int = 2) -> None:
        self._client, self.session = client, session
        self._masking, self._sealing = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        self._seed = os.urandom(shamir.SECRET_BYTES)
        self.keys = protocol.PublicKeys(
            masking=self._masking.public_key().public_bytes_raw(),
            sealing=self._sealing.public_key().public_bytes_raw(),
            seed_digest=hashlib.sha256(self._seed).digest(),
            min_cohort=min_cohort,
        )
        self._shared: tuple[protocol.Share, protocol.SealedShares] | None = None
        self._sealing_keys: dict[int, bytes] = {}
        self._has_masked = False

    def sealing_key(self, peer: int, public: protocol.PublicKeys) -> bytes | None:
        """The one that it has agreed on with the owner of these keys, if it has."""
        is_known = self._shared is not None and self._shared[0].keys.get(peer) == public
        return self._sealing_keys[peer] if is_known else None

    def share(
        self, request: protocol.Share, agreed: Callable[[int], bytes | None] = lambda _: None
    ) -> protocol.SealedShares:
        """`agreed` may have the sealing key for a peer on the same node."""
        if self._shared is None:
            _require(request.keys.get(self._client) == self.keys, "the cohort lacks its keys")
            is_majority = request.threshold >= protocol.threshold_of(len(request.keys))
            _require(is_majority, "the threshold is no majority")
            # So many must help to unmask, and only those whose updates are in the sum are asked.
            if request.threshold < self.keys.min_cohort:
                raise RefusalError(
                    f"its owner's min_cohort allows no sum of fewer than {self.keys.min_cohort} "
                    f"updates, and this round has {len(request.keys)} devices"
                )
            seeds, keys = (
                shamir.split(secret, request.threshold, request.keys)
                for secret in (self._seed, self._masking.private_bytes_raw())
            )
            self._sealing_keys = {
                peer: agreed(peer) or masks.agreed_key(self._sealing, public.sealing, b"shares")
                for peer, public in request.keys.items()
            }
            nonce = _nonce(self._client)
            sealed = {
                peer: ChaCha20Poly1305(key).encrypt(nonce, seeds[peer] + keys[peer], None)
                for peer, key in self._sealing_keys.items()
            }
            self._shared = request, protocol.SealedShares(by_holder=sealed)
        _require(request == self._shared[0], "it has shared its secrets with another cohort")
        return self._shared[1]

    def mask(
        self,
        ring: Ring,
        values: NDArray[np.float64],
        weight: int,
        peers: Collection[int],
        summed_with: Container[int] = (),
    ) -> tuple[Residues, ShareHolder]:
        """`peers` are those that have shared their secrets.

        A simulated node sends one sum of its clients' y. The masks between those who are
        `summed_with` one another would cancel in it to the last bit, and so are not drawn.
        """
        if self._shared is None or self._has_masked:
            raise ProtocolError("it has no unused masks")
        terms = self._shared[0]
        _require_majority(self._client, frozenset(peers), terms.keys, terms.threshold)
        _require(weight <= terms.total_weight, "its weight is more than the cohort's")
        self._has_masked = True
        public = {peer: terms.keys[peer].masking for peer in peers if peer not in summed_with}
        masked = masks.pairwise_masks(self._client, self._masking, public, ring)
        ring.add(masked, masks.expand(self._seed, ring.words))
        ring.add(masked, ring.encode(values, weight / terms.total_weight))
        keys = {peer: self._sealing_keys[peer] for peer in peers}
        holder = ShareHolder(session=self.session, threshold=terms.threshold, sealing_keys=keys)
        return masked, holder


class Participants:
    """Those of one node. A repeated question gets the same answer.

    With a `folder`, a holder is on disk before any reply that depends on it. So a restarted device
    still helps to unmask, and still for only one list of survivors.
    """

    def __init__(self, folder: Path | None = None, min_cohort: int = 2) -> None:
        self._folder, self._min_cohort = folder, min_cohort
        self._participants: dict[int, Participant] = {}
        self._holders: dict[int, ShareHolder] = {}

    def answer(self, client: int, question: bytes) -> bytes:
        request = protocol.QUESTION.validate_json(question)
        if isinstance(request, protocol.Advertise):
            known = self._participants.get(client)
            if known is None or known.session != request.session:
                self._participants[client] = Participant(client, request.session, self._min_cohort)
            return self._participants[client].keys.to_bytes()
        if isinstance(request, protocol.Share):
            agreed = partial(self._sealing_key, request, client)
            return self._participant(client, request.session).share(request, agreed).to_bytes()
        holder = self._holder(client, request.session).bound_to(client, request.survivors)
        self._keep(client, holder)
        return holder.reveal(request.by_owner).to_bytes()

    def mask(
        self,
        client: int,
        session: int,
        ring: Ring,
        values: NDArray[np.float64],
        weight: int,
        peers: Collection[int],
        summed_with: Container[int] = (),
    ) -> Residues:
        participant = self._participant(client, session)
        masked, holder = participant.mask(ring, values, weight, peers, summed_with)
        self._keep(client, holder)
        return masked

    def forget_all_but(self, clients: Collection[int]) -> None:
        for kept in (self._participants, self._holders):
            for client in kept.keys() - clients:
                del kept[client]

    def _sealing_key(self, request: protocol.Share, client: int, peer: int) -> bytes | None:
        known = self._participants.get(peer)
        if known is None or known.keys != request.keys[peer]:
            return None
        return known.sealing_key(client, request.keys[client])

    def _participant(self, client: int, session: int) -> Participant:
        participant = self._participants.get(client)
        if participant is None or participant.session != session:
            raise ProtocolError(_LACKS_KEYS)
        return participant

    def _holder(self, client: int, session: int) -> ShareHolder:
        holder = self._holders.get(client)
        if holder is None and (path := self._path(client)):
            with suppress(OSError, ValueError):
                holder = ShareHolder.model_validate_json(path.read_bytes())
        if holder is None or holder.session != session:
            raise ProtocolError(_LACKS_KEYS)
        return holder

    def _keep(self, client: int, holder: ShareHolder) -> None:
        if path := self._path(client):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(path, holder.to_bytes())
        self._holders[client] = holder

    def _path(self, client: int) -> Path | None:
        return self._folder and self._folder / "share-holders" / f"{client}.json"


def _nonce(sender: int) -> bytes:
    """A pair's key seals one message in each direction."""
    return sender.to_bytes(12)


def _require_majority(
    client: int, clients: frozenset[int], among: Collection[int], threshold: int
) -> None:
    _require(client in clients and clients.issubset(among), "the clients do not fit")
    _require(len(clients) >= threshold, "too few are left")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ProtocolError(otherwise)
