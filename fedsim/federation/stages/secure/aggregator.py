"""The server's side of one secure aggregation."""

import hashlib
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedsim.core.errors import RunError
from fedsim.federation.server.nodes import AnswerCheck
from fedsim.federation.stages.secure import masks, protocol, shamir
from fedsim.federation.stages.secure.masks import Residues

Ask = Callable[[str, dict[int, bytes], int, AnswerCheck], dict[int, bytes]]
"""From a step's name, its questions and the answers that it needs, to those that are sound."""

_Answer = TypeVar("_Answer", bound=protocol.Text)


class Aggregator:
    def __init__(self, ask: Ask, quorum: int) -> None:
        self._ask, self._quorum = ask, quorum
        self.session, self.threshold = secrets.randbits(63), protocol.threshold_of(0)
        self._keys: dict[int, protocol.PublicKeys] = {}
        self._sealed: dict[int, protocol.SealedShares] = {}

    @property
    def least_survivors(self) -> int:
        return max(self.threshold, self._quorum)

    def begin(self, clients: list[int], total_weight: int) -> list[int]:
        """Exchange keys and shares. Returns the clients that may now mask; none if too few."""
        advertise = dict.fromkeys(clients, protocol.Advertise(session=self.session).to_bytes())
        self._keys = self._step("keys", advertise, protocol.PublicKeys, self.least_survivors)
        self.threshold = protocol.threshold_of(len(self._keys))
        if len(self._keys) < self.least_survivors:
            return []
        share = protocol.Share(session=self.session, keys=self._keys, total_weight=total_weight)
        self._sealed = self._step(
            "shares",
            dict.fromkeys(self._keys, share.to_bytes()),
            protocol.SealedShares,
            self.least_survivors,
            lambda answer: answer.by_holder.keys() == self._keys.keys(),
        )
        return sorted(self._sealed) if len(self._sealed) >= self.least_survivors else []

    def unmask(self, masked_sum: Residues, survivors: Collection[int]) -> Residues | None:
        """The sum of the survivors' quantised updates, or None if too few are left."""
        if len(survivors) < self.least_survivors:
            return None
        questions = {
            holder: protocol.Unmask(
                session=self.session,
                survivors=frozenset(survivors),
                by_owner={owner: own.by_holder[holder] for owner, own in self._sealed.items()},
            ).to_bytes()
            for holder in survivors
        }
        revealed = self._step(
            "unmasking",
            questions,
            protocol.RevealedShares,
            self.threshold,
            lambda answer: answer.by_owner.keys() == self._sealed.keys(),
        )
        if len(revealed) < self.threshold:
            return None
        holders, total = sorted(revealed)[: self.threshold], masked_sum.copy()
        public = {survivor: self._keys[survivor].masking for survivor in survivors}
        for owner in self._sealed:
            secret = shamir.combine(
                {holder: revealed[holder].by_owner[owner] for holder in holders}
            )
            if owner in public:
                _require_same(hashlib.sha256(secret).digest(), self._keys[owner].seed_digest)
                total -= masks.expand(secret, len(total))
            else:
                key = X25519PrivateKey.from_private_bytes(secret)
                _require_same(key.public_key().public_bytes_raw(), self._keys[owner].masking)
                total += masks.pairwise_masks(owner, key, public, len(total))
        return total

    def _step(
        self,
        name: str,
        questions: Mapping[int, bytes],
        kind: type[_Answer],
        quorum: int,
        is_complete: Callable[[_Answer], bool] = lambda _: True,
    ) -> dict[int, _Answer]:
        def is_sound(_: int, text: bytes) -> bool:
            return is_complete(kind.model_validate_json(text))

        answers = self._ask(name, dict(questions), quorum, is_sound)
        return {client: kind.model_validate_json(answers[client]) for client in sorted(answers)}


def _require_same(found: bytes, advertised: bytes) -> None:
    if found != advertised:
        raise RunError("Secure aggregation failed: a client gave a wrong share of a secret.")
