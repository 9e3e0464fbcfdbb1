"""Choosing a back end. A fast one must accept the module's structure, and then match the loop."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError, abridge
from fedsim.core.randomness import seeded
from fedsim.core.systems import is_windows
from fedsim.data.samples import ClientData, Samples, SampleStore
from fedsim.training.backends.base import Backend
from fedsim.training.backends.chains import chain_of
from fedsim.training.backends.compiled.backend import CompiledBackend, can_compile
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.fused.backend import FusedBackend, batched_layers
from fedsim.training.backends.loop.backend import LoopBackend, StrictLoop
from fedsim.training.backends.loop.offloaded import OffloadedBackend
from fedsim.training.backends.verification import BackendFactory, disagreement
from fedsim.training.backends.vmap.backend import VmapBackend
from fedsim.training.backends.vmap.exact_operations import EXACT_UNDER_VMAP
from fedsim.training.comparison import failure, first_difference, named, named_buffers
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.module_with_loss import ModuleWithLoss
from fedsim.training.objective import Terms
from fedsim.training.position_tasks import PositionClassification, PositionRegression
from fedsim.training.settings import ClientSettings
from fedsim.training.trainer import Trainer

BackendName = Literal["compiled", "fused", "vmap", "loop"]

# Past this many multiplications an example, a CPU is kept busy by one client's convolutions, and
# the grouped ones that vmap turns them into are slower.
_HEAVY_CONVOLUTIONS = 2_000_000
# Under vmap a module may act on its batch's size, so the trial takes the real one if it is cheap.
_TRIAL_WIDTHS, _TRIAL_BYTES = (4, 64), 2**20
# Where two devices round an input of a ReLU to different signs, a gradient changes by up to 1%.
_SLACK_BETWEEN_DEVICES = 50
_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_TOO_HEAVY = "large convolutions gain nothing from batching on a CPU"
_COMPILED_TAKES = (
    "it takes only a chain of dense layers, 2-d convolutions, pooling, the usual activations and "
    "dropout, with a built-in loss"
)
FUSED_TAKES = (
    "it takes only a chain of trainable dense layers, convolutions, max-pooling, ReLU, Tanh, "
    "Sigmoid and dropout, with a built-in loss"
)


@dataclass(frozen=True)
class BackendChoice:
    name: BackendName
    reason: str
    build: BackendFactory = LoopBackend
    """The back end takes the model for its own."""


_TRIED: WeakKeyDictionary[ModuleWithLoss, BackendChoice | str] = WeakKeyDictionary()


def choose_backend(
    wanted: BackendName | Literal["auto"],
    model: Model,
    examples: SampleStore,
    settings: ClientSettings,
) -> BackendChoice:
    """`model` and `examples` lie on the device that will train, so the trials run there."""
    on_gpu = model.device.type == "cuda"
    if wanted == "loop":
        return _loop("one client at a time, as asked", model, examples)
    if obstacle := obstacle_to_batching(model, examples, settings):
        return _only_loop(wanted, obstacle, model, examples)
    assert isinstance(examples, Samples)
    if wanted in ("auto", "compiled"):
        found = "it runs on a CPU, not on a GPU" if on_gpu else _compiled(model, examples)
        if isinstance(found, BackendChoice):
            return found
        obstacle = found
    if wanted == "auto" and not on_gpu and model.traits.convolution_work > _HEAVY_CONVOLUTIONS:
        return _loop(_TOO_HEAVY, model, examples)
    if wanted in ("auto", "fused"):
        obstacle = FUSED_TAKES
        if (chain := chain_of(model, examples.inputs)) and (layers := batched_layers(chain, model)):
            fused = partial(FusedBackend, chain=layers)
            if (obstacle := disagreement(fused, model, examples, _TRIAL_WIDTHS[0])) is None:
                return BackendChoice("fused", "layers as batched products across clients", fused)
    if wanted in ("auto", "vmap") and not (
        obstacle := _obstacle_to_vmap(model, examples, settings)
    ):
        return BackendChoice("vmap", "batched across clients", VmapBackend)
    return _only_loop(wanted, obstacle, model, examples)


def choose_offloaded_backend(
    model: Model, examples: SampleStore, accelerator: torch.device
) -> BackendChoice:
    """The accelerator must give the CPU's gradient, step and buffers, or the run is refused."""
    build = partial(OffloadedBackend, accelerator=accelerator)
    choice, found = BackendChoice("loop", "one client at a time", build), dict[str, Tensor]()
    repeats = model.traits.has_hashed_dropout or not model.traits.draws_random_numbers
    reason = failure(lambda: found.update(_step_and_gradient(choice, model, examples, repeats)))
    wanted = _step_and_gradient(BackendChoice("loop", ""), model, examples, repeats)
    if reason is None and (name := first_difference(found, wanted, _SLACK_BETWEEN_DEVICES)):
        reason = f"it differs from the CPU in {name}"
    if reason is not None:
        raise InputError(
            f'runtime.device: the model or its loss fails on "{accelerator.type}" ({reason}). '
            'Set runtime.device = "cpu".'
        )
    return choice


def evaluation_backend(
    wanted: BackendName | Literal["auto"],
    model: Model,
    examples: SampleStore,
    settings: ClientSettings,
    device: torch.device,
) -> Backend:
    """For `predictions` alone, on a copy of `model`. Only compiled kernels make those faster."""
    build: BackendFactory = LoopBackend
    may_compile = wanted in ("auto", "compiled") and device.type == "cpu"
    if may_compile and not obstacle_to_batching(model, examples, settings):
        assert isinstance(examples, Samples)
        found = _compiled(model, examples)
        build = found.build if isinstance(found, BackendChoice) else build
    return build(model.copy_to(device), settings)


def obstacle_to_own_loss(
    choice: BackendChoice,
    model: Model,
    examples: SampleStore,
    settings: ClientSettings,
) -> str | None:
    """Why a strategy's own loss cannot be trained under vmap, where a batched `choice` serves."""
    if choice.name == "vmap":
        return None
    if model.device.type == "cpu" and model.traits.convolution_work > _HEAVY_CONVOLUTIONS:
        return _TOO_HEAVY
    assert isinstance(examples, Samples)
    return _obstacle_to_vmap(model, examples, settings)


def obstacle_to_batching(
    model: Model, examples: SampleStore, settings: ClientSettings
) -> str | None:
    if not isinstance(examples, Samples):
        return "the inputs are not one tensor of one shape"
    if isinstance(model.task, PositionClassification | PositionRegression):
        return "a sample has a target for each position"
    return "autocast would round differently" if settings.autocast else None


def _compiled(model: Model, examples: Samples) -> BackendChoice | str:
    """The choice, or what is in its way. A server and a node in one process share the trial."""
    if is_windows():
        return "its kernels are not made for Windows"
    if model.with_loss not in _TRIED:
        found: BackendChoice | str = _COMPILED_TAKES
        if (chain := chain_of(model, examples.inputs)) and can_compile(chain, model):
            target = Target.of_host()
            build = tried = partial(CompiledBackend, chain=chain, target=target)
            if model.layout.dtype != torch.float64:
                # Only the trial needs float64 kernels, and narrow tiles compile in half the time.
                tried = partial(build, target=replace(target, registers=8))
            obstacle = disagreement(tried, model, examples, _TRIAL_WIDTHS[0])
            found = obstacle or BackendChoice("compiled", "kernels for this processor", build)
        _TRIED[model.with_loss] = found
    return _TRIED[model.with_loss]


def _only_loop(
    wanted: str, obstacle: str | None, model: Model, examples: SampleStore
) -> BackendChoice:
    if wanted != "auto":
        raise InputError(f'runtime.backend: "{wanted}" cannot serve: {obstacle}. Use "auto".')
    return _loop(f"not vmap: {obstacle}", model, examples)


def require_gpu_support(model: Model, examples: SampleStore, settings: ClientSettings) -> None:
    plain, autocast = BackendChoice("loop", ""), settings.autocast
    if reason := failure(lambda: _step_and_gradient(plain, model, examples, autocast=autocast)):
        raise InputError(
            f"runtime.device: the model or its loss fails on the GPU ({reason}). Create its "
            'tensors on the device of its inputs, or set runtime.device = "cpu".'
        )


def unfit_for_vmap(model: Model) -> str | None:
    traits = model.traits
    if traits.draws_random_numbers and not traits.has_hashed_dropout:
        return "the module draws random numbers, and each client needs its own seed"
    if traits.side_effect:
        return f"the module {traits.side_effect}"
    if unknown := sorted(traits.operations - EXACT_UNDER_VMAP):
        return f"it is not known to be exact for {abridge(unknown, 3)}"
    return None


def _obstacle_to_vmap(model: Model, examples: Samples, settings: ClientSettings) -> str | None:
    traits = model.traits
    if obstacle := unfit_for_vmap(model):
        return obstacle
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
    plain, faster = BackendChoice("loop", reason), BackendChoice("loop", reason, _channels_last)
    if model.device.type == "cuda":
        strict = BackendChoice("loop", reason, StrictLoop)
        attends = not _ATTENTION.isdisjoint(model.traits.operations)
        works = attends and not failure(lambda: _step_and_gradient(strict, model, examples))
        return strict if works else plain
    if model.traits.convolution_work <= _HEAVY_CONVOLUTIONS:
        return plain
    results: list[dict[str, Tensor]] = []
    if failure(lambda: results.append(_step_and_gradient(faster, model, examples[:2]))):
        return plain
    wanted = _step_and_gradient(plain, model, examples[:2])
    return plain if first_difference(results[0], wanted) else faster


def _channels_last(model: Model, settings: ClientSettings) -> Backend:
    for parameter in model.module.parameters():
        if parameter.requires_grad and parameter.dim() == 4:
            # A convolution's output takes its filters' layout, and so does all that follows.
            laid_out = torch.empty_like(parameter, memory_format=torch.channels_last)
            parameter.data = laid_out.copy_(parameter.detach())
    return LoopBackend(model, settings)


def _step_and_gradient(
    choice: BackendChoice,
    model: Model,
    examples: SampleStore,
    with_step: bool = False,
    autocast: Literal["bfloat16"] | None = None,
) -> dict[str, Tensor]:
    """Try a step. The gradient is in evaluation mode, and so does not depend on random masks."""
    settings = ClientSettings(batch_size="full", autocast=autocast)
    backend = choice.build(model.copy_to(model.device), settings)
    data = ClientData.from_owners(examples, np.zeros(len(examples), np.int64), 1)
    start, buffers = model.read()
    training = LocalTraining(Trainer(backend, data, 0), data.clients, np.ones(1), buffers, 1, 0)
    with seeded(0, "probe", device=model.device):
        gradient = training.gradient(start)
        if with_step:  # it moves the weights by a tenth of their norm, far above their rounding
            lr = 0.1 * float(start.norm()) / (float(gradient.norm()) or 1)
            training.plan = replace(training.plan, lr=lr)
        step = training.descend(start, Terms(), None) - start
    results = named("gradient", model.layout, gradient)
    if with_step:
        results |= named("training step", model.layout, step)
        results |= named_buffers(model.layout, training.buffers)
    return results
