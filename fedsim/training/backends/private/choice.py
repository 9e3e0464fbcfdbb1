"""Choosing a back end for DP-SGD. A fast one must accept the module, and then match the loop."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import torch

from fedsim.core.errors import InputError
from fedsim.core.randomness import seeded
from fedsim.data.samples import ClientData, Samples, SampleStore
from fedsim.training.backends.base import Backend
from fedsim.training.backends.chains import chain_of
from fedsim.training.backends.choice import (
    FUSED_TAKES,
    BackendChoice,
    BackendName,
    obstacle_to_batching,
    unfit_for_vmap,
)
from fedsim.training.backends.fused.backend import batched_layers
from fedsim.training.backends.private.loop import PrivateLoop
from fedsim.training.backends.private.mechanism import DPSGD
from fedsim.training.backends.private.stacked import PrivateFused, PrivateVmap
from fedsim.training.comparison import Results, failure, first_difference, named
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.objective import Terms
from fedsim.training.probing.traits import perturbed
from fedsim.training.settings import ClientSettings
from fedsim.training.trainer import Trainer

# Unclipped, and then with every sample clipped.
_TRIALS = DPSGD(1e30, 0), DPSGD(1e-3, 0)
_TRIAL_OWNERS = np.array([0, 0, 0, 1, 1])


def choose_private_backend(
    wanted: BackendName | Literal["auto"],
    model: Model,
    examples: SampleStore,
    settings: ClientSettings,
    mechanism: DPSGD,
) -> BackendChoice:
    loop = partial(PrivateLoop, mechanism=mechanism)
    if wanted == "loop":
        return BackendChoice("loop", "DP-SGD, one sample at a time, as asked", loop)
    obstacle = obstacle_to_batching(model, examples, settings)
    if wanted == "compiled":
        obstacle = "its kernels do not clip each sample's gradient"
    elif obstacle is None:
        assert isinstance(examples, Samples)
        obstacle = FUSED_TAKES
        chain = chain_of(model, examples.inputs) if wanted != "vmap" else None
        if chain and (layers := batched_layers(chain, model)):
            fused = partial(PrivateFused, chain=layers, mechanism=mechanism)
            if not (obstacle := _disagreement(fused, model, examples)):
                return BackendChoice("fused", "DP-SGD, across clients and samples", fused)
        if wanted != "fused":
            vmap = partial(PrivateVmap, mechanism=mechanism)
            if not (obstacle := unfit_for_vmap(model) or _disagreement(vmap, model, examples)):
                return BackendChoice("vmap", "DP-SGD, across clients and samples", vmap)
    if wanted != "auto":
        raise InputError(f'runtime.backend: "{wanted}" cannot serve: {obstacle}. Use "auto".')
    return BackendChoice("loop", f"DP-SGD, one sample at a time; not vmap: {obstacle}", loop)


def _disagreement(build: Callable[..., Backend], model: Model, examples: Samples) -> str | None:
    """Compare a step of two unequal clients at perturbed weights, in float64 if the model can."""
    wanted: list[Results] = []
    for dtype in (torch.float64, model.layout.dtype):
        trial = partial(_steps, model.converted(dtype), examples.cast(dtype))
        if not failure(lambda: wanted.append(trial(PrivateLoop))):  # noqa: B023
            break
    if not wanted or not any(step.any() for step in wanted[0].values()):
        return "the module gives no finite result near its initial weights to check it by"
    found: Results = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="There is a performance drop")
        if reason := failure(lambda: found.update(trial(build))):
            return f"it fails on this module or loss ({reason})"
    name = first_difference(found, wanted[0])
    return f"it differs from plain PyTorch in {name}" if name else None


def _steps(model: Model, examples: Samples, build: Callable[..., Backend]) -> Results:
    samples = examples[np.arange(len(_TRIAL_OWNERS)) % len(examples)]
    data, (parameters, buffers) = ClientData.from_owners(samples, _TRIAL_OWNERS, 2), model.read()
    results: Results = {}
    for mechanism in _TRIALS:
        own = model.copy_to(model.device)
        backend = build(own, ClientSettings(batch_size="full"), mechanism=mechanism)
        lr = 1 / min(1, mechanism.clip_norm)
        training = LocalTraining(
            Trainer(backend, data, 0), np.arange(2), np.ones(2), buffers, 1, lr
        )
        with backend.process_settings(), seeded(0, "probe", device=model.device):
            start = perturbed(parameters.expand(2, -1))
            step = training.descend(start, Terms(), None) - start
        results |= named(f"step under clipping to {mechanism.clip_norm:g}", model.layout, step)
    return results
