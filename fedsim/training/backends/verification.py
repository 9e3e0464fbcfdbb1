"""Holding a fast back end to the plain loop, on the user's own module, before round 1."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import seeded
from fedsim.data.samples import ClientData, Samples
from fedsim.training.backends.base import Backend
from fedsim.training.backends.loop.backend import LoopBackend
from fedsim.training.layout import Layout
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.objective import Terms
from fedsim.training.probing.traits import perturbed
from fedsim.training.settings import ClientSettings
from fedsim.training.trainer import Trainer

BackendFactory = Callable[[Model, ClientSettings], Backend]
Results = dict[str, Tensor]

# A step moves the weights by this share of their norm: enough to matter in the next one.
_STEP = 0.01
# The largest difference allowed: as a share of a tensor's own norm, and of all its kind's.
_TOLERANCES = {torch.float64: (1e-7, 1e-10), torch.float32: (1e-3, 1e-5)}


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


def failure(action: Callable[[], object]) -> str | None:
    """The first sentence of the exception that `action` raises, if it does."""
    try:
        action()
    except Exception as error:
        return str(error).partition("\n")[0].partition(". ")[0][:160] or type(error).__name__
    return None


def first_difference(found: Results, wanted: Results) -> str | None:
    """A tensor that should be zero holds rounding errors, which are judged by its kind's norm."""
    norms = {name: float(value.norm()) for name, value in wanted.items()}
    for name, value in wanted.items():
        own, shared = _TOLERANCES[value.dtype]
        kind = name.partition("'")[0]
        largest = max(norm for other, norm in norms.items() if other.startswith(kind))
        if not float((found[name] - value).norm()) <= own * norms[name] + shared * largest:
            return name
    return None


def named(kind: str, layout: Layout, flat: Tensor) -> Results:
    parts = zip(layout.parameters.names, layout.parameters.split(flat), strict=True)
    return {f"the {kind} of '{name}'": value for name, value in parts}


class _Trial:
    def __init__(self, model: Model, examples: Samples, width: int, dtype: torch.dtype) -> None:
        self._model = model.converted(dtype)
        sizes = [2 * width, width + (width + 1) // 2]
        owners = np.repeat([0, 1], sizes)
        samples = examples[np.arange(len(owners)) % len(examples)]
        self._data = ClientData.from_owners(samples.cast(dtype), owners, 2)
        self._settings = ClientSettings(batch_size=width)
        parameters, self._buffers = self._model.read()
        with seeded(0, "probe"):
            self._start = perturbed(parameters.expand(2, -1))
        self.wanted: Results = {}

    def run_loop(self) -> None:
        self.wanted = self.run(LoopBackend)

    def run(self, build: BackendFactory) -> Results:
        backend = build(self._model, self._settings)
        trainer, layout = Trainer(backend, self._data, 0), self._model.layout
        training = LocalTraining(trainer, np.arange(2), np.ones(2), self._buffers, 1, 0)
        with backend.process_settings(), seeded(0, "probe"):
            gradient = training.gradient(self._start)
            if not self.wanted:
                self._lr = _STEP * float(self._start.norm()) / (float(gradient.norm()) or 1)
            training.plan = replace(training.plan, lr=self._lr)
            step = training.descend(self._start, Terms(), None) - self._start
        results = named("training step", layout, step) | named("gradient", layout, gradient)
        for name, value in zip(layout.buffer_names, training.buffers, strict=True):
            finite = value.to(layout.dtype).nan_to_num(0, 0, 0)  # a mask may hold infinities
            results[f"the buffer '{name}'"] = finite
        with seeded(0, "probe"):
            scores = backend.score(self._start[0], self._buffers, self._data.samples)
        results["the evaluation"] = torch.tensor(scores["loss"], dtype=layout.dtype)
        return results | {"the loss": training.work.loss_sum.to(layout.dtype)}
