"""A node's means of training: its model, data and back end, and how much to train at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fedsim.data.samples import ClientData
from fedsim.randomness import Integers
from fedsim.training.backends.base import Backend
from fedsim.training.batches import Batcher
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings

# A CPU's chunk should stay in its cache. Both are constants, not read from the machine, because
# the chunks decide the order of floating-point sums.
_CHUNK_BYTES = {"cpu": 16 * 2**20, "cuda": 512 * 2**20}
_NARROWEST_SLICE = 4


@dataclass(frozen=True)
class Trainer:
    model: Model
    backend: Backend
    data: ClientData
    settings: ClientSettings
    seed: int

    @cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.data)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def chunks(self, clients: Integers) -> Iterator[Integers]:
        """Positions in `clients` to train together: alike in size, largest first, none empty."""
        _, sizes = self.data.locate(clients)
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        layout = self.model.layout
        weight_bytes = layout.parameters.size * layout.dtype.itemsize
        while len(order):
            width = int(self.settings.batch_sizes(sizes[order[:1]])[0])
            per_client = weight_bytes + width * self.model.traits.bytes_per_example
            most = max(1, _CHUNK_BYTES[self.device.type] // per_client)
            count = -(-len(order) // -(-len(order) // most))  # evenly, with no small remainder
            yield order[:count]
            order = order[count:]

    def widest_batch(self, clients: int, sizes: Integers) -> int:
        """How many examples of each of so many clients a pass over all their data takes at once."""
        width = _CHUNK_BYTES[self.device.type] // (clients * self.model.traits.bytes_per_example)
        if self.model.task.per_example and not self.model.traits.mixes_examples:
            return max(width, _NARROWEST_SLICE)
        # Here the result may depend on the slices, so a batch is never cut.
        return max(width, int(self.settings.batch_sizes(sizes).max()))
