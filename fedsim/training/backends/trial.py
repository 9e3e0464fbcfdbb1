"""The one trial before round 1: a back end is held to the plain loop, on the user's own module."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import seeded
from fedsim.data.samples import ClientData, SampleStore
from fedsim.training.backends.base import Backend
from fedsim.training.backends.loop.backend import LoopBackend
from fedsim.training.comparison import Results, failure, first_difference, named, named_buffers
from fedsim.training.layout import Packing
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.objective import Terms
from fedsim.training.probing.traits import perturbed
from fedsim.training.settings import ClientSettings
from fedsim.training.trainer import Trainer

BackendFactory = Callable[[Model, ClientSettings], Backend]

# A step moves the weights by this share of their norm: enough to matter in the next one. It moves
# no single tensor by more than the second share, or the trial would diverge.
_STEP, _STEP_OF_A_TENSOR = 0.01, 0.3
# In the first a step runs as usual, in the second it is captured, and in the third only replayed.
_EPOCHS_ON_A_GPU = 3.0


@dataclass(frozen=True)
class Trial:
    """Some clients take a gradient in evaluation mode, train for an epoch, and are evaluated."""

    model: Model
    data: ClientData
    start: Tensor
    """`[clients, P]`."""
    settings: ClientSettings
    reference: BackendFactory = LoopBackend
    lr: float | None = None
    """Left out, the gradient gives it. A trial with a rate of its own takes no gradient."""
    compares_training: bool = True

    @classmethod
    def of_two_clients(
        cls,
        model: Model,
        examples: SampleStore,
        width: int,
        reference: BackendFactory = LoopBackend,
        lr: float | None = None,
        settings: ClientSettings | None = None,
    ) -> "Trial":
        """At different, perturbed weights, each takes two batches of `width`, and one is short.

        With `settings` it is in the model's precision. Otherwise it is in float64, which shows
        smaller faults, unless the module cannot run in that.
        """
        owners = np.repeat([0, 1], [2 * width, width + (width + 1) // 2])
        samples = examples[np.arange(len(owners)) % len(examples)]
        for dtype in dict.fromkeys([torch.float64] * (settings is None) + [model.layout.dtype]):
            converted = model if dtype == model.layout.dtype else model.converted(dtype)
            with seeded(0, "probe", device=model.device):
                start = perturbed(converted.read()[0].expand(2, -1))
            data = ClientData.from_owners(samples.cast(dtype), owners, 2)
            trial = cls(
                converted, data, start, settings or ClientSettings(batch_size=width), reference, lr
            )
            if trial.expected:
                break
        return trial

    @classmethod
    def of_one_batch(cls, model: Model, examples: SampleStore) -> "Trial":
        """For a variant of the loop: one client, with the model as it is."""
        data = ClientData.from_owners(examples, np.zeros(len(examples), np.int64), 1)
        return cls(model, data, model.read()[0][None], ClientSettings(batch_size="full"))

    @cached_property
    def expected(self) -> Results:
        """The reference's results; none if it fails."""
        results: Results = {}
        failure(lambda: results.update(self._results(self.reference)))
        return results

    def failure_of(self, build: BackendFactory) -> str | None:
        with warnings.catch_warnings(action="ignore"):  # another back end may train in the end
            return failure(lambda: self._results(build))

    def disagreement(self, build: BackendFactory, slack: float = 1) -> str | None:
        """Why the back end cannot be trusted with this model, or None if it matches."""
        values = self.expected.values()
        if not (any(v.any() for v in values) and all(v.isfinite().all() for v in values)):
            return "the module gives no finite result near its initial weights to check it by"
        results: Results = {}
        with warnings.catch_warnings():
            # vmap warns when it has to loop over an operator, which is slower than our loop.
            warnings.filterwarnings("error", message="There is a performance drop")
            if reason := failure(lambda: results.update(self._results(build))):
                return f"it cannot run this module or loss ({reason})"
        starts = named("training step", self.model.layout, self.start)
        name = first_difference(results, self.expected, slack, starts)
        return f"it differs from plain PyTorch in {name}" if name else None

    def _results(self, build: BackendFactory) -> Results:
        model, start, layout = self.model, self.start, self.model.layout
        backend, buffers = build(model.copy_to(model.device), self.settings), model.read()[1]
        repeats = model.device.type == "cuda" and len(start) > 1
        epochs = np.full(len(start), _EPOCHS_ON_A_GPU if repeats else 1.0)
        trainer, results = Trainer(backend, self.data, 0), Results()
        training = LocalTraining(trainer, self.data.clients, epochs, buffers, 1, self.lr or 0)
        with backend.process_settings(), seeded(0, "probe", device=model.device):
            if self.lr is None:
                gradient = training.gradient(start)
                lr = _rate(layout.parameters, start, gradient) / epochs[0]
                training.plan = replace(training.plan, lr=lr)
                results = named("gradient", layout, gradient)
            step = training.descend(start, Terms(), None) - start
        if not self.compares_training:
            return results
        results = named("training step", layout, step) | results
        results |= named_buffers(layout, training.buffers)
        if self.lr is None:
            with seeded(0, "probe", device=model.device):
                scores = backend.score(start[0], buffers, self.data.samples)
            results["the evaluation"] = start.new_tensor(scores["loss"])
            results["the loss"] = training.work.loss_sum.to(layout.dtype)
        return results


def _rate(packing: Packing, start: Tensor, gradient: Tensor) -> float:
    pairs = zip(packing.split(start), packing.split(gradient), strict=True)
    limits = [_STEP_OF_A_TENSOR * weights.norm() / slopes.norm() for weights, slopes in pairs]
    whole = _STEP * float(start.norm()) / (float(gradient.norm()) or 1)
    return min(whole, *map(float, limits))
