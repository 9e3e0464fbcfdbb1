"""Holding a fast back end to the plain loop, on the user's own module, before round 1."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from fedsim.core.randomness import seeded
from fedsim.data.samples import ClientData, Samples
from fedsim.training.backends.base import Backend
from fedsim.training.backends.loop.backend import LoopBackend
from fedsim.training.comparison import Results, failure, first_difference, named, named_buffers
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.objective import Terms
from fedsim.training.probing.traits import perturbed
from fedsim.training.settings import ClientSettings
from fedsim.training.trainer import Trainer

BackendFactory = Callable[[Model, ClientSettings], Backend]

# A step moves the weights by this share of their norm: enough to matter in the next one.
_STEP = 0.01
# In the first a step runs as usual, in the second it is captured, and in the third only replayed.
_EPOCHS_ON_A_GPU = 3.0


def disagreement(build: BackendFactory, model: Model, examples: Samples, width: int) -> str | None:
    """Why the back end cannot be trusted with this model, or None if it matches the loop.

    Two clients with different, perturbed weights take a gradient in evaluation mode, and two steps
    in training mode with batches of `width`, one of them short. Their gradients, losses, steps and
    buffers are compared, and so is an evaluation: in float64, unless the module cannot run in it.
    """
    trial = _Trial(model, examples, width, torch.float64)
    if failure(trial.run_loop) and model.layout.dtype != torch.float64:
        trial = _Trial(model, examples, width, model.layout.dtype)
        failure(trial.run_loop)
    if not trial.wanted or not all(v.isfinite().all() for v in trial.wanted.values()):
        return "the module gives no finite result near its initial weights to check it by"
    found: Results = {}
    if reason := failure(lambda: found.update(trial.run(build))):
        return f"it fails on this module or loss ({reason})"
    if name := first_difference(found, trial.wanted):
        return f"it differs from plain PyTorch in {name}"
    return None


class _Trial:
    def __init__(self, model: Model, examples: Samples, width: int, dtype: torch.dtype) -> None:
        self._model = model.converted(dtype)
        sizes = [2 * width, width + (width + 1) // 2]
        owners = np.repeat([0, 1], sizes)
        samples = examples[np.arange(len(owners)) % len(examples)]
        self._data = ClientData.from_owners(samples.cast(dtype), owners, 2)
        self._settings = ClientSettings(batch_size=width)
        parameters, self._buffers = self._model.read()
        with seeded(0, "probe", device=model.device):
            self._start = perturbed(parameters.expand(2, -1))
        self.wanted: Results = {}

    def run_loop(self) -> None:
        self.wanted = self.run(LoopBackend)

    def run(self, build: BackendFactory) -> Results:
        backend = build(self._model, self._settings)
        trainer, layout = Trainer(backend, self._data, 0), self._model.layout
        epochs = np.full(2, _EPOCHS_ON_A_GPU if trainer.device.type == "cuda" else 1.0)
        training = LocalTraining(trainer, np.arange(2), epochs, self._buffers, 1, 0)
        with backend.process_settings(), seeded(0, "probe"):
            gradient = training.gradient(self._start)
            if not self.wanted:
                self._lr = _STEP * float(self._start.norm()) / (float(gradient.norm()) or 1)
            training.plan = replace(training.plan, lr=self._lr)
            step = training.descend(self._start, Terms(), None) - self._start
        results = named("training step", layout, step) | named("gradient", layout, gradient)
        results |= named_buffers(layout, training.buffers)
        with seeded(0, "probe"):
            scores = backend.score(self._start[0], self._buffers, self._data.samples)
        results["the evaluation"] = self._start.new_tensor(scores["loss"])
        return results | {"the loss": training.work.loss_sum.to(layout.dtype)}
