"""The interface between a federated method and the engine."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fedsim.core.options import Options
from fedsim.core.randomness import hashed
from fedsim.federation.cohort import Cohort
from fedsim.federation.replies import Replies
from fedsim.training.layout import Layout
from fedsim.training.model import Model
from fedsim.training.parts import Part, names_in
from fedsim.training.settings import ClientSettings

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Federation:
    """What a strategy may know before round 1."""

    start: Tensor
    """The initial trainable parameters, `[P]`, in float64."""
    sizes: Tensor
    """Every client's number of samples."""
    cohort_size: int
    """How many clients a round has; the most, or under Poisson sampling the mean."""
    settings: ClientSettings
    seed: int
    layout: Layout
    _model: Model | None = field(default=None, repr=False)

    @property
    def buffers(self) -> Tensor:
        """The initial buffers, as one float64 vector `[B]`."""
        assert self._model is not None
        return self.layout.read(self._model.with_loss)[1].to_vector()

    def split(self, parameters: Tensor) -> Tensors:
        """Views of `[..., P]` as the module's tensors, by name."""
        packing = self.layout.parameters
        pieces = parameters.split([shape.numel() for shape in packing.shapes], dim=-1)
        named = zip(packing.names, pieces, packing.shapes, strict=True)
        return {name: piece.view((*parameters.shape[:-1], *shape)) for name, piece, shape in named}

    def mask(self, part: Part) -> Tensor:
        """Which of the P parameters belong to this part."""
        assert self._model is not None
        return self.layout.parameters.mask(names_in(part, self._model))

    def generator(self, purpose: str, round: int = 0) -> torch.Generator:
        """Random numbers that depend on the scenario's seed and these arguments alone."""
        return torch.Generator().manual_seed(int(hashed(self.seed, purpose, round)[0]))

    @cached_property
    def total_samples(self) -> int:
        return int(self.sizes.sum())


@dataclass(frozen=True)
class Server:
    """The server's side of a round. Its tensors are copies, on the CPU."""

    federation: Federation
    round: int
    lr: float
    clients: Tensor
    """This round's cohort, ascending."""
    model: Tensor
    """The trainable parameters that the round starts from, `[P]`, in float64."""
    state: Tensors
    _rows: Tensors = field(repr=False)
    _as_client: Callable[[dict[str, Any]], Cohort] | None = field(default=None, repr=False)

    def rows(self, name: str, clients: Tensor) -> Tensor:
        """These clients' rows of a tensor from `Strategy.server_rows`."""
        return self._rows[name].index_select(0, clients)

    def as_client(self, **settings: Any) -> Cohort:
        """The server as a cohort of one client, whose data is the server's own samples.

        It trains as `[client]` says, but for the keys in `settings`. With an `optimizer`, that
        one's rate and other options have their defaults. Its buffers are the server model's; in
        `aggregate`, the clients' merged ones. Needs `uses_server_samples`.
        """
        if self._as_client is None:
            raise LookupError("Server.as_client needs `uses_server_samples = True` on the class")
        return self._as_client(settings)

    def generator(self, purpose: str) -> torch.Generator:
        """Random numbers for this round, the same on every runtime and after a resume."""
        return self.federation.generator(purpose, self.round)


@dataclass(frozen=True)
class Update:
    """The result of `Strategy.train`. Every tensor has a leading client axis."""

    send: Tensors
    """For the server, which reads it from `Replies`."""
    keep: Tensors = field(default_factory=dict)
    """The entries of the clients' state that change."""
    log: Tensors = field(default_factory=dict)
    """One number a client. The round's metrics get the mean."""


@dataclass(frozen=True)
class Aggregate:
    """The result of `Strategy.aggregate`."""

    model: Tensor
    """The new trainable parameters, `[P]`."""
    keep: Tensors = field(default_factory=dict)
    """The entries of the server's state that change."""
    log: dict[str, float | Tensor] = field(default_factory=dict)
    """Numbers for the round's metrics."""
    rows: Tensors = field(default_factory=dict)
    """New rows of the tensors from `Strategy.server_rows`, one for each of `Replies.clients`."""
    buffers: Tensor | None = None
    """The new model's buffers, `[B]`, in place of the clients' merged ones."""


class Strategy(Options):
    """A federated method: immutable options, and two functions over state that the engine owns.

    Strategies see trainable parameters only. The engine merges buffers, leaves frozen
    parameters alone, and rejects a client whose update is not finite.
    """

    single_updates: ClassVar[bool] = False
    """Whether `aggregate` needs `Replies.each`. If not, nodes send only their clients' sums."""
    own_models: ClassVar[bool] = False
    """Whether each client has a model of its own, in the server's rows `models`. The engine
    then keeps buffers for each client, and evaluates and saves those models too."""
    shares_model: ClassVar[bool] = True
    """If not, the reported metrics are the mean over the clients' own models. Those are the
    server's under `own_models`; or else they are a `PersonalStrategy`'s, and no buffers travel."""
    takes_efforts: ClassVar[bool] = True
    """Whether clients train for as many epochs as they are told, so that a game can set them."""
    pools_data: ClassVar[bool] = False
    """Whether all samples are given to one client, whatever the partition."""
    uses_server_samples: ClassVar[bool] = False
    """Whether it calls `Server.as_client`, so that the server must have samples of its own."""
    buffer_rule: ClassVar[Literal["mean", "median"]] = "mean"
    """How the engine merges the clients' buffers. A robust method sets "median"."""

    def check(self, federation: Federation) -> dict[str, str]:
        """Raise `InputError` if the method cannot run here; return lines for the summary."""
        return {}

    def server_state(self, federation: Federation) -> Tensors:
        """The server's state before round 1."""
        return {}

    def server_state_is_mean_over(self) -> Literal["samples", "clients"] | None:
        """Say so if all of `server_state` is a mean of the clients' state.

        A device can then join a run that has begun, and the engine moves the means to match.
        """
        return None

    def server_rows(self, federation: Federation) -> Tensors:
        """What the server keeps for each client, a row for each. A round touches its own alone."""
        return {}

    def client_state(self, start: Tensor) -> Tensors:
        """One client's state before it first takes part, given the initial parameters."""
        return {}

    def client_buffer_state(self, buffers: Tensor) -> Tensors:
        """More of that state, given the initial buffers, `[B]`: for models that a client keeps."""
        return {}

    def broadcast(self, server: Server) -> Tensors:
        """What the whole cohort gets besides the model; it appears in `Cohort.received`."""
        return {}

    def address(self, server: Server) -> Tensors:
        """What each client alone gets, a row for each of `server.clients`; likewise."""
        return {}

    @abstractmethod
    def train(self, cohort: Cohort, z: Tensor) -> Update:
        """The clients' side of a round, given the server's model `z` of shape `[P]`."""

    @abstractmethod
    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        """The server's side of a round. Not called in a round without an accepted update."""
