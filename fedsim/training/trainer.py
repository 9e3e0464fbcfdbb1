"""A node's means of training: its model, data and back end, and how much to train at once."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch

from fedsim.data.samples import ClientData
from fedsim.randomness import Integers
from fedsim.training.backends.base import Backend
from fedsim.training.batches import Batcher
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings

# A CPU's chunk should stay in its cache. This is a constant, not read from the machine, because
# the chunks decide the order of floating-point sums.
_CHUNK_BYTES = {"cpu": 16 * 2**20}
# A chunk takes several times its weights: optimiser, gradients, state and messages.
_SHARE_OF_FREE_MEMORY = 16
_NARROWEST_SLICE = 4
# Samples whose steps on a first matrix are applied together, and the least matrix worth that.
_WINDOW_SAMPLES = 64
_SMALLEST_DEFERRED = 4096
_LARGEST_SAMPLE_SPACE = 256


@cache
def _chunk_bytes_on(gpu: torch.device) -> int:
    """A power of two, so that a little more or less free memory changes no result."""
    free, _ = torch.cuda.mem_get_info(gpu)
    return max(2**20, 1 << (int(free) // _SHARE_OF_FREE_MEMORY).bit_length() - 1)


@dataclass(frozen=True)
class Trainer:
    model: Model
    backend: Backend
    data: ClientData
    settings: ClientSettings
    seed: int

    @cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.data, self.model.layout.dtype)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def defers(self) -> bool:
        """Whether steps on the first matrix are put off; see `Deferral`."""
        is_wide = self.model.layout.parameters.shapes[0].numel() >= _SMALLEST_DEFERRED
        return self.backend.starts_with_matrix and self.settings.is_plain_sgd and is_wide

    def span(self, width: int) -> int:
        """The steps in a window, for batches of this width."""
        return max(1, _WINDOW_SAMPLES // width) if self.defers else 1

    def prefers_sample_space(self, samples: int, passes: float) -> bool:
        """Whether `SampleSpace` takes fewer multiplications than so many passes in windows."""
        outputs, inputs = self.model.layout.parameters.shapes[0]
        saved = (passes - 1) * inputs * (2 * outputs + _WINDOW_SAMPLES / 2)
        return samples <= _LARGEST_SAMPLE_SPACE and samples * (inputs + passes * outputs) < saved

    def chunks(self, clients: Integers) -> list[Integers]:
        """Positions in `clients` to train together: alike in size, largest first, none empty."""
        _, sizes = self.data.locate(clients)
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        layout = self.model.layout
        chunks: list[Integers] = []
        # A deferred matrix is read once a window, and need not stay in the cache.
        weight_bytes = layout.parameters.size * layout.dtype.itemsize // (4 if self.defers else 1)
        while len(order):
            largest = int(sizes[order[0]])
            width = int(self.settings.batch_sizes(sizes[order[:1]])[0])
            window = min(largest, width * self.span(width)) * self.data.samples.inputs[0].nbytes
            per_client = weight_bytes + window + width * self.backend.bytes_per_example
            most = max(1, self._chunk_bytes // per_client)
            pieces = -(-len(order) // most)
            if pieces > 1 and (len(chunks) + pieces) % 2:
                pieces += 1  # cores come in pairs, and an odd chunk would leave one idle
            count = -(-len(order) // pieces)  # evenly, with no small remainder
            chunks.append(order[:count])
            order = order[count:]
        return chunks

    def widest_batch(self, clients: int, sizes: Integers) -> int:
        """How many examples of each of so many clients a pass over all their data takes at once."""
        width = self._chunk_bytes // (clients * self.backend.bytes_per_example)
        if self.model.task.per_example and not self.model.traits.mixes_examples:
            return max(width, _NARROWEST_SLICE)
        # Here the result may depend on the slices, so a batch is never cut.
        return max(width, int(self.settings.batch_sizes(sizes).max()))

    @property
    def _chunk_bytes(self) -> int:
        return _CHUNK_BYTES.get(self.device.type) or _chunk_bytes_on(self.device)
