"""Choosing a back end by the module's structure."""

import warnings
from typing import Literal

import numpy as np
import torch

from fedsim.data.samples import Samples
from fedsim.errors import InputError
from fedsim.randomness import seeded
from fedsim.training.backends.base import Backend
from fedsim.training.backends.chains import chain_of
from fedsim.training.backends.fused import FusedBackend
from fedsim.training.backends.layers import Convolution
from fedsim.training.backends.loop import LoopBackend
from fedsim.training.backends.vmap import VmapBackend
from fedsim.training.batches import Batch
from fedsim.training.model import Model

BackendName = Literal["fused", "vmap", "loop"]

# Past this many multiplications an example, a CPU is kept busy by one client's convolutions, and
# the grouped ones that vmap turns them into are slower.
_HEAVY_CONVOLUTIONS = 2_000_000


def choose_backend(
    wanted: BackendName | Literal["auto"], model: Model, examples: Samples, on_gpu: bool
) -> tuple[BackendName, str]:
    """The back end to use, and why."""
    if wanted == "loop":
        return "loop", "one client at a time, as asked"
    chain = None if wanted == "vmap" else chain_of(model, examples.inputs)
    unfolded = sum(layer.work for layer in chain or [] if isinstance(layer, Convolution))
    work = unfolded if chain else model.traits.convolution_work
    if wanted == "auto" and not on_gpu and work > _HEAVY_CONVOLUTIONS:
        return "loop", "large convolutions gain nothing from batching on a CPU"
    if chain is not None:
        return "fused", "layers as batched products across clients"
    if wanted == "fused":
        raise InputError(
            'runtime.backend: "fused" takes only a chain of trainable dense layers, convolutions, '
            'max-pooling, ReLU, Tanh and Sigmoid, with a built-in loss. Use "auto".'
        )
    obstacle = _obstacle_to_vmap(model, examples)
    if obstacle is None:
        return "vmap", "batched across clients"
    if wanted == "vmap":
        raise InputError(f'runtime.backend: {obstacle}. Set runtime.backend = "auto".')
    return "loop", obstacle


def build_backend(name: BackendName, model: Model, examples: Samples) -> Backend:
    if name == "fused":
        chain = chain_of(model, examples.inputs)
        assert chain is not None
        return FusedBackend(model, chain)
    if name == "vmap":
        return VmapBackend(model)
    # A module that calls `view` on an image fails with the channels last.
    heavy = model.traits.convolution_work > _HEAVY_CONVOLUTIONS
    works = heavy and _failure(LoopBackend(model.copy_to(model.device), True), examples) is None
    return LoopBackend(model, channels_last=works)


def require_gpu_support(model: Model, examples: Samples) -> None:
    if reason := _failure(LoopBackend(model), examples):
        raise InputError(
            f"runtime.device: the model or its loss fails on the GPU ({reason}). Create its "
            'tensors on the device of its inputs, or set runtime.device = "cpu".'
        )


def _obstacle_to_vmap(model: Model, examples: Samples) -> str | None:
    if model.traits.draws_random_numbers:
        return "the module draws random numbers, and vmap cannot give each client its own seed"
    with warnings.catch_warnings():
        # vmap warns when it has to loop over an operator, which is slower than our loop.
        warnings.filterwarnings("error", message="There is a performance drop")
        reason = _failure(VmapBackend(model.copy_to(model.device)), examples)
    return reason and f"vmap cannot run this module or loss ({reason})"


def _failure(backend: Backend, examples: Samples) -> str | None:
    layout = backend.model.layout
    parameters, buffers = layout.read(backend.model.module)
    inputs, targets = (torch.stack([tensor, tensor]) for tensor in examples.tensors)
    counts, shares = (
        np.full(2, len(examples)),
        parameters.new_full(inputs.shape[:2], 1 / len(examples)),
    )
    try:
        with backend.settings(), seeded(0, "probe", device=backend.model.device):
            for training in (True, False):
                batch = Batch(inputs, targets, counts, shares, np.zeros(2, "u8"), training)
                backend.gradients(
                    layout.parameters.stack(parameters, 2), layout.stack_buffers(buffers, 2), batch
                )
    except Exception as error:
        return str(error).partition("\n")[0].partition(". ")[0][:160] or type(error).__name__
    return None
