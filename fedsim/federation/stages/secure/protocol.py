"""What the server and a client say to each other, beside the masked update."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter

from fedsim.federation.messages import ENGINE_PREFIX
from fedsim.federation.stages.secure.shamir import SHARE_BYTES

MOST_CLIENTS = 500
# In the broadcast: the clients that have shared their secrets, and the number of their session.
PEERS, SESSION = f"{ENGINE_PREFIX}peers", f"{ENGINE_PREFIX}session"
_TAG_BYTES = 16


def _bytes(count: int) -> object:
    return Field(min_length=count, max_length=count)


_Key = Annotated[bytes, _bytes(32)]
_Share = Annotated[bytes, _bytes(SHARE_BYTES)]
_Sealed = Annotated[bytes, _bytes(2 * SHARE_BYTES + _TAG_BYTES)]


def threshold_of(clients: int) -> int:
    """A majority, so that no two groups can each reveal one of a client's two secrets."""
    return max(2, clients // 2 + 1)


class Text(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="hex", val_json_bytes="hex")

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()


class Advertise(Text):
    step: Literal["advertise"] = "advertise"
    session: int


class PublicKeys(Text):
    masking: _Key
    sealing: _Key
    seed_digest: _Key
    """By which the server can tell a seed that wrong shares gave."""
    min_cohort: int = Field(2, ge=2)
    """The least threshold that the client accepts."""


class Share(Text):
    step: Literal["share"] = "share"
    session: int
    keys: dict[NonNegativeInt, PublicKeys] = Field(max_length=MOST_CLIENTS)
    threshold: int = Field(le=MOST_CLIENTS)
    total_weight: PositiveInt


class SealedShares(Text):
    by_holder: dict[int, _Sealed]


class Unmask(Text):
    step: Literal["unmask"] = "unmask"
    session: int
    survivors: frozenset[int]
    by_owner: dict[int, _Sealed]


class RevealedShares(Text):
    by_owner: dict[int, _Share]
    """Of a survivor's own seed, and of any other's masking key."""


QUESTION = TypeAdapter[Advertise | Share | Unmask](
    Annotated[Advertise | Share | Unmask, Field(discriminator="step")]
)
