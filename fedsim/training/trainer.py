"""A node's means of training: its back end and data, and how much to train at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fedsim.core.randomness import Integers
from fedsim.data.augmentation import Augmentation
from fedsim.data.samples import ClientData
from fedsim.training.backends.base import Backend
from fedsim.training.backends.own_loss import OwnLossTraining
from fedsim.training.batches import Batcher
from fedsim.training.model import Model
from fedsim.training.parts import Part, names_in
from fedsim.training.settings import ClientSettings
from fedsim.training.sharing import Sharing


@dataclass(frozen=True)
class Trainer:
    backend: Backend
    data: ClientData
    seed: int
    augmentation: Augmentation | None = None
    division: Sharing | None = None
    """Left out: the whole model is shared."""
    obstacle_to_vmap: Callable[[], str | None] = lambda: "it was not tried on this model"

    @property
    def model(self) -> Model:
        return self.backend.model

    @property
    def settings(self) -> ClientSettings:
        return self.backend.settings

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.data, self.model.layout.dtype, self.device, self.augmentation)

    @cached_property
    def sharing(self) -> Sharing:
        return self.division or Sharing(self.model)

    @cached_property
    def on_own_loss(self) -> OwnLossTraining:
        return OwnLossTraining(self.backend, self.obstacle_to_vmap)

    def trained_in(self, part: Part | None) -> frozenset[str] | None:
        """The parameters that a descent on this part trains; None if that is all of them."""
        if part is None and not self.sharing.frozen:
            return None
        every = frozenset(self.model.layout.parameters.names)
        chosen = (
            every if part is None else every & names_in(part, self.model)
        ) - self.sharing.frozen
        return None if chosen == every else chosen

    def chunks(self, clients: Integers) -> list[Integers]:
        """Positions in `clients` to train together: alike in size, largest first, none empty."""
        _, sizes = self.data.locate(clients)
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        chunks: list[Integers] = []
        while len(order):
            largest, sample_bytes = int(sizes[order[0]]), self.data.samples.sample_bytes
            width = int(self.settings.batch_sizes(sizes[order[:1]])[0])
            per_client = self.backend.bytes_per_client(largest, width, sample_bytes)
            most = max(1, self.backend.chunk_bytes // per_client)
            pieces = -(-len(order) // most)
            if pieces > 1 and (len(chunks) + pieces) % 2:
                pieces += 1  # cores come in pairs, and an odd chunk would leave one idle
            count = -(-len(order) // pieces)  # evenly, with no small remainder
            chunks.append(order[:count])
            order = order[count:]
        return chunks
