"""The interface that every back end implements: a whole local run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.accelerators import memory_of
from fedsim.core.randomness import Integers, seed_global_generators
from fedsim.data.samples import ClientData, SampleStore
from fedsim.training.layout import Buffers
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
from fedsim.training.tasks import added

# A CPU's chunk should stay in its cache. This is a constant, not read from the machine, because
# the chunks decide the order of floating-point sums.
CHUNK_BYTES = {"cpu": 16 * 2**20}
# On a GPU a chunk takes several times its bytes: optimiser, gradients, messages and graphs.
_SHARE_OF_GPU = 32
_NARROWEST_SLICE = 4


class Backend(ABC):
    shares_cores = True
    """Whether, on a CPU, each core may train a chunk with a back end of its own."""
    deals_out_clients = False
    """Whether it keeps all cores at work on one chunk, by giving each a client at a time."""

    def __init__(self, model: Model, settings: ClientSettings) -> None:
        self.model = model
        self.settings = settings

    @abstractmethod
    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        """The parameters after local training, `[clients, P]`: hand an executor to `drive`."""

    @abstractmethod
    def gradient(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        """The gradient at the start on all of each client's data, `[clients, P]`."""

    def predictions(
        self, parameters: Tensor, buffers: Buffers, samples: SampleStore
    ) -> Iterator[tuple[Any, Tensor]]:
        """The outputs in evaluation mode and the targets, batch by batch."""
        return self.model.at(parameters, buffers).predictions(samples)

    @torch.no_grad()
    def score(self, parameters: Tensor, buffers: Buffers, samples: SampleStore) -> dict[str, float]:
        """As `Model.score`."""
        batches = self.predictions(parameters, buffers, samples)
        return added(self.model.task.score(*batch) for batch in batches)

    def client_scores(
        self, run: LocalRun, problem: LocalProblem, data: ClientData
    ) -> dict[str, Tensor]:
        """`score` for each client of the run, at its start and on its samples in `data`.

        The totals are float64 on the CPU. Without any sample there is only a `count`.
        """
        model, starts = self.model, problem.start.expand(len(run.clients), -1)
        totals = {"count": torch.zeros(len(starts), dtype=torch.float64)}
        firsts, sizes = data.locate(run.clients)
        for row in np.flatnonzero(sizes).tolist():
            if not model.traits.is_thread_safe:
                seed_global_generators(int(run.full_pass_seeds[row]), model.device)
            buffers = model.layout.join_buffers([buffer[row] for buffer in problem.buffers])
            samples = data.samples[data.indices[firsts[row] : firsts[row] + sizes[row]]]
            for name, value in self.score(starts[row], buffers, samples).items():
                totals.setdefault(name, torch.zeros_like(totals["count"]))[row] = value
        return totals

    def process_settings(self) -> AbstractContextManager[object]:
        """What must hold, in the whole process, while this back end is at work."""
        return nullcontext()

    @property
    def chunk_bytes(self) -> int:
        device = self.model.device
        return CHUNK_BYTES.get(device.type) or memory_of(device) // _SHARE_OF_GPU

    @property
    def example_bytes(self) -> int:
        """What a backward pass keeps for each example."""
        return self.model.traits.bytes_per_example

    def bytes_per_client(self, samples: int, width: int, sample_bytes: int) -> int:
        """What a client with so many samples, in batches of this width, takes of a chunk."""
        layout = self.model.layout
        batch = width * (sample_bytes + self.example_bytes)
        return layout.parameters.size * layout.dtype.itemsize + batch

    def full_pass_shape(self, sizes: Integers) -> tuple[int, int]:
        """How many examples of how many clients a pass over all their data takes at once."""
        example = self.example_bytes
        if self.model.is_separable:
            return max(self.chunk_bytes // (len(sizes) * example), _NARROWEST_SLICE), len(sizes)
        # Here the result may depend on the slices, so they must not depend on who else trains.
        batch = int(self.settings.batch_sizes(sizes).max())
        width = max(CHUNK_BYTES["cpu"] // example, batch)
        return width, max(1, self.chunk_bytes // (min(width, int(sizes.max())) * example))

    def slice_shares(self, counts: Integers, sizes: Integers) -> NDArray[np.float64]:
        """The weight of a slice of so many terms in the loss on all of each client's samples.

        A loss that sums gets the scale of one batch, which is the scale that the steps follow.
        """
        terms = np.minimum(self.settings.batch_sizes(sizes), sizes)
        return (terms if self.model.task.sums_loss else counts) / sizes

    def stopping_test_gives_step(self, run: LocalRun) -> NDArray[np.bool_]:
        """The clients whose one batch has the gradient that the stopping test has just taken."""
        traits = self.model.traits
        is_same = traits.same_in_both_modes and traits.leaves_no_trace
        is_same &= run.batcher.has_fixed_samples and self.settings.autocast is None
        return np.asarray((run.steps_per_epoch == 1) & is_same)
