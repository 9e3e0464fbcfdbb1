"""The server's side of one secure aggregation."""

import hashlib
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedsim.core.errors import RunError
from fedsim.federation.server.nodes import AnswerCheck
from fedsim.federation.stages.secure import masks, protocol, shamir
from fedsim.federation.stages.secure.fixed_point import Residues, Ring

Ask = Callable[[str, dict[int, bytes], int, AnswerCheck], dict[int, bytes]]
"""From a step's name, its questions and the answers that it needs, to those that are sound."""

_Answer = TypeVar("_Answer", bound=protocol.Text)


class Session(protocol.Text):
    """What the server has once the shares are in. None of it is secret."""

    number: int
    threshold: int
    total_weight: int
    keys: dict[int, protocol.PublicKeys]
    sealed: dict[int, protocol.SealedShares]
    """By the shares' owner. These clients may mask; there are none if too few answered."""


@dataclass(frozen=True)
class Aggregator:
    ask: Ask

    def begin(self, clients: list[int], total_weight: int, threshold: int, least: int) -> Session:
        """Exchange keys and shares. `threshold` shares give a secret, and `least` must go on.

        Both rise to what the clients demand. One that demands more than there are will refuse.
        """
        number, sealed = secrets.randbits(63), {}
        advertise = dict.fromkeys(clients, protocol.Advertise(session=number).to_bytes())
        keys = self._step("keys", advertise, protocol.PublicKeys, least)
        demands = (own.min_cohort for own in keys.values() if own.min_cohort <= len(keys))
        threshold = max([threshold, *demands])
        least = max(least, threshold)
        if len(keys) >= least:
            share = protocol.Share(
                session=number, keys=keys, threshold=threshold, total_weight=total_weight
            )
            sealed = self._step(
                "shares",
                dict.fromkeys(keys, share.to_bytes()),
                protocol.SealedShares,
                least,
                lambda answer: answer.by_holder.keys() == keys.keys(),
            )
        return Session(
            number=number,
            threshold=threshold,
            total_weight=total_weight,
            keys=keys,
            sealed=sealed if len(sealed) >= least else {},
        )

    def unmask(
        self, session: Session, ring: Ring, masked_sum: Residues, survivors: Collection[int]
    ) -> Residues | None:
        """The sum of the survivors' quantised updates, or None if too few answer."""
        sealed = session.sealed
        questions = {
            holder: protocol.Unmask(
                session=session.number,
                survivors=frozenset(survivors),
                by_owner={owner: shares.by_holder[holder] for owner, shares in sealed.items()},
            ).to_bytes()
            for holder in survivors
        }
        revealed = self._step(
            "unmasking",
            questions,
            protocol.RevealedShares,
            session.threshold,
            lambda answer: answer.by_owner.keys() == sealed.keys(),
        )
        if len(revealed) < session.threshold:
            return None
        holders, total = sorted(revealed)[: session.threshold], masked_sum.copy()
        public = {survivor: session.keys[survivor].masking for survivor in survivors}
        for owner in sealed:
            secret = shamir.combine(
                {holder: revealed[holder].by_owner[owner] for holder in holders}
            )
            if owner in public:
                _require_same(hashlib.sha256(secret).digest(), session.keys[owner].seed_digest)
                ring.subtract(total, masks.expand(secret, ring.words))
            else:
                key = X25519PrivateKey.from_private_bytes(secret)
                _require_same(key.public_key().public_bytes_raw(), session.keys[owner].masking)
                ring.add(total, masks.pairwise_masks(owner, key, public, ring))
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

        answers = self.ask(name, dict(questions), quorum, is_sound)
        return {client: kind.model_validate_json(answers[client]) for client in sorted(answers)}


def _require_same(found: bytes, advertised: bytes) -> None:
    if found != advertised:
        raise RunError("Secure aggregation failed: a client gave a wrong share of a secret.")
