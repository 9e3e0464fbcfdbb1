"""A chain of layers with its loss and optimiser, as programs for the driver."""

from enum import Enum, auto
from functools import cache

import numpy as np
from torch import nn

from fedsim.training.backends.chains import Link
from fedsim.training.backends.compiled.kernels import losses, memory, optimizers
from fedsim.training.backends.compiled.layers import LAYERS, Passes
from fedsim.training.backends.compiled.llvm.library import Library
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.compiled.program import (
    BATCH,
    KERNELS,
    Argument,
    Field,
    KernelCall,
    Memory,
    Program,
    address_of,
)
from fedsim.training.backends.compiled.views import Matrix, Outside, copy, multiply
from fedsim.training.backends.compiled.workspace import (
    Parameters,
    Workspace,
    parameter_view,
)
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
from fedsim.training.tasks import Regression


class Routine(Enum):
    """What to do with a job's samples."""

    TRAIN = auto()
    GRADIENT = auto()
    """Add up their gradient."""
    DIFFERENTIATE = auto()
    """The same, and take the objective's norm."""
    STEP = auto()
    """There are none: take a step along the gradient that the job brings."""
    PREDICT = auto()


@cache
def library_for(target: Target, real_bits: int) -> Library:
    return Library(dict(sorted(KERNELS.items())), target, real_bits)


class Network:
    """It owns the memory that its programs work on, so it serves one thread at a time."""

    def __init__(
        self,
        chain: list[Link],
        model: Model,
        settings: ClientSettings,
        target: Target,
        capacity: int,
        trained: frozenset[str],
    ) -> None:
        dtype = np.dtype(f"f{model.layout.dtype.itemsize}")
        self.library, self._settings = library_for(target, 8 * dtype.itemsize), settings
        self._space = space = Workspace(dtype, target.vector_bits // 8 // dtype.itemsize, capacity)
        packing = model.layout.parameters
        self._weights, self._gradient, self._offset = (
            Parameters(space, packing, trained) for _ in range(3)
        )
        count = 2 if settings.optimizer != "sgd" else 1 if settings.momentum else 0
        self.moments = space.zeros(count * self._weights.flat.size)
        weights = self._weights.stored | _frozen(space, chain, packing.names)
        self._passes = net = Passes(space, weights, trained)
        x = space.activations(chain[0].before, is_flat=True, has_errors=False)
        samples = Field("rows"), Field("done"), BATCH
        net.forward.append(memory.gather(x.values, x.pitch, Field("inputs"), x.features, *samples))
        for link in _pooled_before_relu(chain):
            x = LAYERS[type(link.layer)](net, link, x)
        self._outputs = x
        scored = x.errors, x.values, x.pitch, x.features, Field("targets"), *samples
        total = Field("share"), address_of("loss")
        if isinstance(model.task, Regression):
            net.go_back(losses.squared_error(*scored, *total, model.task.factor / x.features))
        else:
            net.go_back(losses.cross_entropy(*scored, *total))
        self._programs: dict[Routine, list[Program]] = {}

    def programs(self, routine: Routine) -> list[int]:
        """The addresses of the driver's four programs."""
        if routine not in self._programs:
            made = [Program(calls, self.library.addresses) for calls in self._calls(routine)]
            self._programs[routine] = made
        return [program.address for program in self._programs[routine]]

    def _calls(
        self, routine: Routine
    ) -> tuple[list[KernelCall], list[KernelCall], list[KernelCall], list[KernelCall]]:
        """Those at a job's start, for each slice of a batch, after each batch, and at its end."""
        net, x, settings = self._passes, self._outputs, self._settings
        load, store = self._load(), self._store()
        if routine is Routine.PREDICT:
            place = Field("outputs"), x.features, x.values, x.pitch, Field("done"), BATCH
            return load, [*net.forward, memory.scatter(*place)], [], []
        if routine is Routine.STEP:
            return load, [], [], self._step() + store
        passes = net.forward + net.backward
        fits = settings.batch_size != "full" and settings.batch_size <= self._space.capacity
        if routine is Routine.TRAIN and settings.is_plain_sgd and fits:
            # The products go straight into the weights, and no gradient is stored.
            rate, weights = Field("minus_lr"), self._weights.flat
            passes.append(optimizers.step_on_terms(weights, *self._terms(), rate))
            return load, passes + self._products(self._weights, 1, rate), [], store
        passes += self._products(self._gradient, Field("accumulates"), 1.0)
        if routine is Routine.TRAIN:
            return load, passes, self._step(), store
        return load, passes, [], store if routine is Routine.GRADIENT else [self._norm(), *store]

    def _products(
        self, into: Parameters, accumulates: Argument, scale: Argument
    ) -> list[KernelCall]:
        calls = []
        for name, left, right in self._passes.gradients:
            if name in self._passes.trained:
                target = Matrix.of(into.stored[name][:, : right.shape[1]], batched=False)
                zeros = self._space.zeros(right.shape[1])
                calls += [
                    multiply(target, left, right, zeros, accumulates=accumulates, scale=scale)
                ]
        return calls

    def _terms(self) -> tuple[Argument, ...]:
        return self._offset.flat, Field("offset"), Field("curvature"), self._weights.flat.size

    def _norm(self) -> KernelCall:
        objective = self._weights.flat, self._gradient.flat, *self._terms()
        return optimizers.gradient_norm(*objective, address_of("norm"))

    def _step(self) -> list[KernelCall]:
        settings, limit = self._settings, float(self._settings.clip_norm or 0)
        objective = self._weights.flat, self._gradient.flat, *self._terms()
        shared = *objective, Field("norm"), limit, Field("minus_lr"), self.moments
        if settings.optimizer == "sgd":
            step = optimizers.sgd(*shared, float(settings.momentum))
        else:
            step = optimizers.adam(*shared, float(settings.decoupled_decay), Field("step"))
        return [self._norm(), step] if limit else [step]

    def _load(self) -> list[KernelCall]:
        # A client that diverged has left its padding without numbers.
        calls = [memory.clear(stored, stored.size) for stored in self._weights.padded()]
        calls += [memory.clear(v, v.size).when("gradient_in") for v in self._gradient.padded()]
        calls += [memory.clear(self._offset.flat, self._space.lanes)]
        calls += self._weights.load("start") + self._offset.load("offset", trained_only=True)
        calls += self._gradient.load("gradient_in", trained_only=True)
        if self.moments.size:
            cleared = memory.clear(self.moments, Field("training") * self.moments.size)
            loaded = copy(self.moments, Outside(Field("moments_in")))
            calls += [cleared.unless("moments_in"), loaded.when("moments_in")]
        return calls

    def _store(self) -> list[KernelCall]:
        calls = self._weights.add_change() + self._weights.store("result")
        calls += self._gradient.store("gradient_out")
        if self.moments.size:
            calls += [copy(Outside(Field("moments_out")), self.moments).when("moments_out")]
        return calls


def _frozen(space: Workspace, chain: list[Link], trained: tuple[str, ...]) -> dict[str, Memory]:
    stored = {}
    for link in chain:
        for own, name in link.names.items():
            if name not in trained:
                value = link.layer.get_parameter(own).detach()
                stored[name] = space.zeros(*space.stored_shape(value.shape))
                parameter_view(stored[name], value.shape)[:] = value.numpy()
    return stored


def _pooled_before_relu(chain: list[Link]) -> list[Link]:
    """A ReLU keeps the order within a window, so it can follow the pooling, on fewer numbers."""
    links = list(chain)
    for place in range(1, len(links)):
        if type(links[place].layer) is nn.MaxPool2d and type(links[place - 1].layer) is nn.ReLU:
            links[place - 1], links[place] = links[place], links[place - 1]
    return links
