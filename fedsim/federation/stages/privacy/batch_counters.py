"""The batch counters of normalisation layers, advanced without a look at the clients' data."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.data.lazy.store import LazySamples
from fedsim.data.samples import ClientData, Samples, SampleStore
from fedsim.training.local_training import LocalTraining
from fedsim.training.objective import Terms


def is_batch_counter(name: str) -> bool:
    return name.rpartition(".")[2] == "num_batches_tracked"


def counted(training: LocalTraining, parameters: Tensor, steps: Integers) -> Tensor | None:
    """Each client's integer buffers as they came, with the counters advanced by its `steps`.

    A counter's own value will not do, because a module may run a layer only on certain data. How
    far a step moves it is therefore measured on blank samples. None if there is no counter.
    """
    trainer, layout = training.trainer, training.layout
    counters = [
        torch.full(shape, is_batch_counter(name))
        for name, shape in zip(layout.integers.names, layout.integers.shapes, strict=True)
    ]
    if not any(counter.any() for counter in counters):
        return None
    first = training.initial_buffers(np.zeros(1, np.int64))
    data = ClientData.from_owners(_blank(trainer.data.samples), np.zeros(2, np.int64), 1)
    probe = LocalTraining(
        replace(trainer, data=data), data.clients, np.zeros(1), first, training.round, training.lr
    )
    probe.descend(parameters.clone(), Terms(), None)
    before = first.integers.cpu()
    change = probe.buffers.integers.cpu() - before
    return before + torch.from_numpy(steps)[:, None] * change * layout.integers.join(counters)


def _blank(samples: SampleStore) -> SampleStore:
    """Two samples of zeros. Among structured inputs an integer may be a length, and so is one."""
    two = samples[np.zeros(2, np.int64)]
    if isinstance(two, LazySamples):
        return two.mapped(lambda b: b.map(lambda t: torch.full_like(t, not t.is_floating_point())))
    return Samples(*two.whole().map(torch.zeros_like))
