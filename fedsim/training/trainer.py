"""A node's means of training: its back end and data, and how much to train at once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fedsim.core.randomness import Integers
from fedsim.data.augmentation import Augmentation
from fedsim.data.samples import ClientData
from fedsim.training.backends.base import Backend
from fedsim.training.batches import Batcher
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings


@dataclass(frozen=True)
class Trainer:
    backend: Backend
    data: ClientData
    seed: int
    wide_seeds: bool = True
    """See `seed_generator`."""
    augmentation: Augmentation | None = None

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
