"""Choosing a back end. A fast one must accept the module's structure, and then match the loop."""

import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError, abridge
from fedsim.core.randomness import seeded
from fedsim.data.samples import ClientData, Samples, SampleStore
from fedsim.training.backends.base import Backend
from fedsim.training.backends.fused.backend import FusedBackend
from fedsim.training.backends.fused.chains import chain_of
from fedsim.training.backends.fused.layers import Convolution, Layer
from fedsim.training.backends.loop.backend import LoopBackend
from fedsim.training.backends.verification import disagreement, failure, first_difference, named
from fedsim.training.backends.vmap.backend import VmapBackend
from fedsim.training.backends.vmap.exact_operations import EXACT_UNDER_VMAP
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.objective import Terms
from fedsim.training.position_tasks import PositionClassification, PositionRegression
from fedsim.training.settings import ClientSettings
from fedsim.training.trainer import Trainer

BackendName = Literal["fused", "vmap", "loop"]

# Past this many multiplications an example, a CPU is kept busy by one client's convolutions, and
# the grouped ones that vmap turns them into are slower.
_HEAVY_CONVOLUTIONS = 2_000_000
# Under vmap a module may act on its batch's size, so the trial takes the real one if it is cheap.
_TRIAL_WIDTHS, _TRIAL_BYTES = (4, 64), 2**20


@dataclass(frozen=True)
class BackendChoice:
    name: BackendName
    reason: str
    chain: list[Layer] | None = None
    channels_last: bool = False

    def build(self, model: Model, settings: ClientSettings) -> Backend:
        """The back end takes `model` for its own."""
        if self.chain is not None:
            return FusedBackend(model, settings, self.chain)
        if self.name == "vmap":
            return VmapBackend(model, settings)
        for parameter in model.module.parameters() if self.channels_last else []:
            if parameter.requires_grad and parameter.dim() == 4:
                # A convolution's output takes its filters' layout, and so does all that follows.
                laid_out = torch.empty_like(parameter, memory_format=torch.channels_last)
                parameter.data = laid_out.copy_(parameter.detach())
        return LoopBackend(model, settings)


def choose_backend(
    wanted: BackendName | Literal["auto"],
    model: Model,
    examples: SampleStore,
    settings: ClientSettings,
    on_gpu: bool,
) -> BackendChoice:
    if wanted == "loop":
        return _loop("one client at a time, as asked", model, examples)
    if not isinstance(examples, Samples):
        return _only_loop(wanted, "the inputs are not one tensor of one shape", model, examples)
    if isinstance(model.task, PositionClassification | PositionRegression):
        return _only_loop(wanted, "a sample has a target for each position", model, examples)
    if settings.autocast is not None:
        return _only_loop(wanted, "autocast would round differently", model, examples)
    chain = None if wanted == "vmap" else chain_of(model, examples.inputs)
    unfolded = sum(layer.work for layer in chain or [] if isinstance(layer, Convolution))
    work = unfolded if chain else model.traits.convolution_work
    if wanted == "auto" and not on_gpu and work > _HEAVY_CONVOLUTIONS:
        return _loop("large convolutions gain nothing from batching on a CPU", model, examples)
    obstacle: str | None = (
        "it takes only a chain of trainable dense layers, convolutions, max-pooling, ReLU, Tanh "
        "and Sigmoid, with a built-in loss"
    )
    if chain is not None:
        fused = BackendChoice("fused", "layers as batched products across clients", chain)
        if (obstacle := disagreement(fused.build, model, examples, _TRIAL_WIDTHS[0])) is None:
            return fused
    if wanted != "fused" and (obstacle := _obstacle_to_vmap(model, examples, settings)) is None:
        return BackendChoice("vmap", "batched across clients")
    return _only_loop(wanted, obstacle, model, examples)


def _only_loop(
    wanted: str, obstacle: str | None, model: Model, examples: SampleStore
) -> BackendChoice:
    if wanted != "auto":
        raise InputError(f'runtime.backend: "{wanted}" cannot serve: {obstacle}. Use "auto".')
    return _loop(f"not vmap: {obstacle}", model, examples)


def require_gpu_support(model: Model, examples: SampleStore) -> None:
    if reason := failure(lambda: _step_and_gradient(BackendChoice("loop", ""), model, examples)):
        raise InputError(
            f"runtime.device: the model or its loss fails on the GPU ({reason}). Create its "
            'tensors on the device of its inputs, or set runtime.device = "cpu".'
        )


def _obstacle_to_vmap(model: Model, examples: Samples, settings: ClientSettings) -> str | None:
    traits = model.traits
    if traits.draws_random_numbers:
        return "the module draws random numbers, and each client needs its own seed"
    if traits.side_effect:
        return f"the module {traits.side_effect}"
    if unknown := sorted(traits.operations - EXACT_UNDER_VMAP):
        return f"it is not known to be exact for {abridge(unknown, 3)}"
    if traits.unreached and settings.weight_decay:
        return f"weight decay must pass over '{traits.unreached[0]}', which gets no gradient"
    narrowest, widest = _TRIAL_WIDTHS
    batch = widest if settings.batch_size == "full" else min(widest, settings.batch_size)
    width = max(narrowest, min(batch, _TRIAL_BYTES // traits.bytes_per_example))
    with warnings.catch_warnings():
        # vmap warns when it has to loop over an operator, which is slower than our loop.
        warnings.filterwarnings("error", message="There is a performance drop")
        return disagreement(VmapBackend, model, examples, width)


def _loop(reason: str, model: Model, examples: SampleStore) -> BackendChoice:
    """Large convolutions are faster with the channels last, which `view` cannot bear, for one."""
    plain, faster = (BackendChoice("loop", reason, None, last) for last in (False, True))
    if model.traits.convolution_work <= _HEAVY_CONVOLUTIONS:
        return plain
    results: list[dict[str, Tensor]] = []
    if failure(lambda: results.append(_step_and_gradient(faster, model, examples[:2]))):
        return plain
    wanted = _step_and_gradient(plain, model, examples[:2])
    return plain if first_difference(results[0], wanted) else faster


def _step_and_gradient(
    choice: BackendChoice, model: Model, examples: SampleStore
) -> dict[str, Tensor]:
    """Try a step. Return the gradient in evaluation mode, which does not depend on random masks."""
    backend = choice.build(model.copy_to(model.device), ClientSettings(batch_size="full"))
    data = ClientData.from_owners(examples, np.zeros(len(examples), np.int64), 1)
    start, buffers = model.read()
    training = LocalTraining(Trainer(backend, data, 0), data.clients, np.ones(1), buffers, 1, 0)
    with seeded(0, "probe", device=model.device):
        gradient = training.gradient(start)
        training.descend(start, Terms(), None)
    return named("gradient", model.layout, gradient)
