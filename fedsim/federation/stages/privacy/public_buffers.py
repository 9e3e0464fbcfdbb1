"""Buffers, such as BatchNorm's statistics, from the server's own samples.

The clients' buffers have no noise, and are withheld. The server's follow from the noised model and
from samples that no client holds, so they cost no privacy.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import hashed
from fedsim.data.fitting import public_samples
from fedsim.data.samples import Request, SampleStore
from fedsim.federation.server.evaluator import Evaluator
from fedsim.training.layout import Buffers

# At BatchNorm's usual momentum, so many batches leave 3% of the last round's statistics.
_BATCHES, _MOST_BATCH_SIZE = 32, 32


def changing_buffers(evaluator: Evaluator) -> list[str]:
    """Those of the shared model that training changes."""
    changed = evaluator.model.traits.changed_tensors
    return [name for name in evaluator.plan.federation.layout.buffer_names if name in changed]


@dataclass(frozen=True)
class PublicBuffers:
    evaluator: Evaluator
    samples: SampleStore

    @classmethod
    def of(cls, evaluator: Evaluator) -> "PublicBuffers | None":
        """None if there are no such buffers, or no samples."""
        samples = public_samples(evaluator.held_out)
        return cls(evaluator, samples) if samples and changing_buffers(evaluator) else None

    @torch.no_grad()
    def renewed(self, parameters: Tensor, before: Buffers, round: int) -> Buffers:
        """After forward passes in training mode."""
        evaluator, samples = self.evaluator, self.samples
        model = evaluator.model.at(*evaluator.whole_model(parameters, before))
        size = min(_MOST_BATCH_SIZE, len(samples), model.evaluation_size)
        draws = hashed(evaluator.plan.federation.seed, "buffers", round, np.arange(_BATCHES * size))
        rows = (draws % np.uint64(len(samples))).astype(np.int64).reshape(_BATCHES, size)
        model.set_mode(True, size)
        for batch in samples.batches(map(Request, rows)):
            model.with_loss(*batch.map(lambda values: values.to(model.device)))
        _, buffers = evaluator.plan.federation.layout.read(model.with_loss)
        return Buffers(*(values.cpu() for values in buffers))
