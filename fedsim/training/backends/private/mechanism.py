"""The random parts of DP-SGD, which all its back ends share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.accelerators import uploaded
from fedsim.core.randomness import Integers, hashed, uniform_from
from fedsim.data.samples import Seeds
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.noise import NoiseSource, SeededNoise
from fedsim.training.settings import CLIP_EPSILON

_FOR_TRIALS = SeededNoise(0)


class PoissonBatch(NamedTuple):
    """One step's samples, for the clients that take it."""

    rows: Integers
    """`[clients, width]`, in the store. Those past a client's count repeat one of its samples."""
    counts: Integers
    seeds: Seeds
    """For each sample's dropout and augmentation."""
    step_seeds: Seeds
    expected: Integers
    """Each client's mean count."""


@dataclass(frozen=True)
class DPSGD:
    """A step's gradient is (sum_i g_i min(1, C / |g_i|) + N(0, (sigma C)^2)) / B.

    g_i is the gradient of sample i's loss in a batch of its own. Each of a client's n samples is
    in the sum with probability B / n, and an epoch has ceil(n / B) steps.

    Abadi et al., "Deep Learning with Differential Privacy", CCS 2016.
    """

    clip_norm: float
    noise_multiplier: float
    source: NoiseSource = _FOR_TRIALS
    """Of the batches and the noise. The default is only for comparing back ends."""

    def batches(
        self, run: LocalRun, rows: Integers, epoch: int, sizes: Integers
    ) -> Iterator[PoissonBatch]:
        """An epoch's batches, of these mean sizes. The clients with the most steps come first."""
        starts, totals = run.batcher.data.locate(run.clients[rows])
        steps, epoch_seeds = run.steps_in(epoch)[rows], run.epoch_seeds(rows, epoch)
        for step in range(steps[0]):
            active = np.s_[: np.count_nonzero(steps > step)]
            seeds = hashed(step, "private step", epoch_seeds[active])
            places = self._poisson_places(seeds, totals[active, None], sizes[active, None])
            counts = (places < totals[active, None]).sum(axis=1)
            places = places[:, : max(1, counts.max())].clip(max=totals[active, None] - 1)
            chosen = run.batcher.data.indices[starts[active, None] + places]
            own = self._bits("sample", seeds, places)
            yield PoissonBatch(chosen, counts, own, seeds, sizes[active])

    def clip_factors(self, norms: Tensor) -> Tensor:
        return (self.clip_norm / (norms + CLIP_EPSILON)).clamp(max=1)

    def noised_mean(self, sums: Tensor, batch: PoissonBatch) -> Tensor:
        """From the sums of the clipped gradients, `[clients, P]`, which are overwritten."""
        if self.noise_multiplier:
            self.source.add_to(sums, self.noise_multiplier * self.clip_norm, batch.step_seeds)
        return sums.div_(uploaded(batch.expected, sums.device, sums.dtype)[:, None])

    def _poisson_places(self, seeds: Seeds, totals: Integers, means: Integers) -> Integers:
        """Ascending, and going on past `totals`. Drawing the gaps costs only the batch's size."""
        places: NDArray[np.float64] = np.full((len(seeds), 1), -1.0)
        with np.errstate(divide="ignore"):
            log_miss = np.log1p(-means / totals)
        block = np.arange(means.max() + 4 * math.isqrt(means.max()) + 4)
        while (places[:, -1:] < totals).any():
            draws = uniform_from(self._bits("gap", seeds, places.shape[1] + block))
            gaps = np.floor(np.log1p(-draws) / log_miss) + 1
            places = np.hstack([places, places[:, -1:] + gaps.cumsum(axis=1)])
        return places[:, 1:].astype(np.int64)

    def _bits(self, purpose: str, seeds: Seeds, counters: Integers) -> Seeds:
        return self.source.bits(hashed(0, purpose, seeds[:, None], counters))


def require_covered(problem: LocalProblem) -> None:
    reads_data = problem.tolerance is not None and not problem.estimates
    if reads_data or not (problem.loss is None and problem.rule is None):
        raise ValueError("DP-SGD covers no stopping test, and no loss or rule of a strategy's own")
