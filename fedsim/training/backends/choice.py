"""Choosing a back end by the module's structure."""

import warnings
from typing import Literal

import numpy as np
import torch

from fedsim.data.samples import Samples
from fedsim.errors import InputError
from fedsim.randomness import seeded
from fedsim.training.backends.base import Backend
from fedsim.training.backends.fused import FusedBackend, dense_chain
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
    fusable = dense_chain(model, examples.inputs.dim() - 1) is not None and model.task.per_example
    if fusable and wanted != "vmap":
        return "fused", "dense layers as batched products across clients"
    if wanted == "fused":
        raise InputError(
            'runtime.backend: "fused" takes only an nn.Sequential of trainable dense layers with '
            'ReLU, Tanh or Sigmoid, and a built-in loss. Set runtime.backend = "auto".'
        )
    if wanted == "auto" and not on_gpu and model.traits.convolution_work > _HEAVY_CONVOLUTIONS:
        return "loop", "large convolutions gain nothing from vmap on a CPU"
    obstacle = _obstacle_to_vmap(model, examples)
    if obstacle is None:
        return "vmap", "batched across clients"
    if wanted == "vmap":
        raise InputError(f'runtime.backend: {obstacle}. Set runtime.backend = "auto".')
    return "loop", obstacle


def build_backend(name: BackendName, model: Model, input_dimensions: int) -> Backend:
    if name == "fused":
        layers = dense_chain(model, input_dimensions)
        assert layers is not None
        return FusedBackend(model, layers)
    return VmapBackend(model) if name == "vmap" else LoopBackend(model)


def _obstacle_to_vmap(model: Model, examples: Samples) -> str | None:
    if model.traits.draws_random_numbers:
        return "the module draws random numbers, and vmap cannot give each client its own seed"
    parameters, buffers = model.layout.read(model.module)
    inputs, targets = (torch.stack([tensor, tensor]) for tensor in examples.tensors)
    backend = VmapBackend(model.copy_to(model.device))
    try:
        with warnings.catch_warnings(), seeded(0, "probe"):
            # vmap warns when it has to loop over an operator, which is slower than our loop.
            warnings.filterwarnings("error", message="There is a performance drop")
            for training in (True, False):
                backend.gradients(
                    model.layout.parameters.stack(parameters, 2),
                    model.layout.stack_buffers(buffers, 2),
                    Batch(inputs, targets, np.full(2, len(examples)), np.zeros(2, "u8"), training),
                )
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(". ")[0][:160]
        return f"vmap cannot run this module or loss ({reason})"
    return None
