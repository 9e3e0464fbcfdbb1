"""Choosing a back end. A fast one must accept the module's structure, and then match the loop."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch

from fedsim.core.errors import InputError, abridge
from fedsim.core.systems import is_windows
from fedsim.data.samples import Samples, SampleStore
from fedsim.training.backends.base import Backend
from fedsim.training.backends.chains import chain_of
from fedsim.training.backends.compiled.backend import CompiledBackend, can_compile
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.fused.backend import FusedBackend, batched_layers
from fedsim.training.backends.loop.backend import LoopBackend, StrictLoop, with_channels_last
from fedsim.training.backends.loop.offloaded import OffloadedBackend
from fedsim.training.backends.private.loop import PrivateLoop
from fedsim.training.backends.private.mechanism import DPSGD
from fedsim.training.backends.private.stacked import PrivateFused, PrivateVmap
from fedsim.training.backends.trial import BackendFactory, Trial
from fedsim.training.backends.vmap.backend import VmapBackend
from fedsim.training.backends.vmap.exact_operations import EXACT_UNDER_VMAP
from fedsim.training.model import Model
from fedsim.training.module_with_loss import ModuleWithLoss
from fedsim.training.position_tasks import PositionClassification, PositionRegression
from fedsim.training.settings import ClientSettings

BackendName = Literal["compiled", "fused", "vmap", "loop"]

# Past this many multiplications an example, a CPU is kept busy by one client's convolutions, and
# the grouped ones that vmap turns them into are slower.
_HEAVY_CONVOLUTIONS = 2_000_000
# Under vmap a module may act on its batch's size, so the trial takes the real one if it is cheap.
_NARROWEST_TRIAL, _WIDEST_TRIAL, _TRIAL_BYTES = 4, 64, 2**20
# Unclipped, and then with every sample clipped.
_PRIVATE_TRIALS = DPSGD(1e30, 0), DPSGD(1e-3, 0)
# Where two devices round an input of a ReLU to different signs, a gradient changes by up to 1%.
_SLACK_BETWEEN_DEVICES = 50
_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_TOO_HEAVY = "large convolutions gain nothing from batching on a CPU"
_COMPILED_TAKES = (
    "it takes only a chain of dense layers, 2-d convolutions, pooling, the usual activations and "
    "dropout, with a built-in loss"
)
_FUSED_TAKES = (
    "it takes only a chain of trainable dense layers, convolutions, max-pooling, ReLU, Tanh, "
    "Sigmoid and dropout, with a built-in loss"
)


@dataclass(frozen=True)
class BackendChoice:
    name: BackendName
    reason: str
    build: BackendFactory = LoopBackend
    """The back end takes the model for its own."""


Attempt = BackendChoice | str
"""The choice, or what is in its way."""

_COMPILED: WeakKeyDictionary[ModuleWithLoss, Attempt] = WeakKeyDictionary()


@dataclass(frozen=True)
class Chooser:
    """`model` and `examples` lie on the device that will train, so the trials run there."""

    model: Model
    examples: SampleStore
    settings: ClientSettings
    dp_sgd: DPSGD | None = None

    def choose(self, name: BackendName | Literal["auto"]) -> BackendChoice:
        if name == "loop":
            return self._loop("one client at a time, as asked")
        if name != "auto":
            if isinstance(attempt := self._attempt(name), str):
                raise InputError(f'runtime.backend: "{name}" cannot serve: {attempt}. Use "auto".')
            return attempt
        attempt = self._attempt("compiled")
        if isinstance(attempt, str) and self._is_too_heavy and not self._obstacle_to_batching():
            return self._loop(_TOO_HEAVY)
        for slower in ("fused", "vmap"):
            attempt = self._attempt(slower) if isinstance(attempt, str) else attempt
        return self._loop(f"not vmap: {attempt}") if isinstance(attempt, str) else attempt

    def offloaded(self, accelerator: torch.device) -> BackendChoice:
        """The accelerator must give the CPU's gradient, step and buffers, or the run is refused."""
        build, traits = partial(OffloadedBackend, accelerator=accelerator), self.model.traits
        repeats = traits.has_hashed_dropout or not traits.draws_random_numbers
        trial = replace(Trial.of_one_batch(self.model, self.examples), compares_training=repeats)
        if reason := trial.disagreement(build, _SLACK_BETWEEN_DEVICES):
            raise InputError(
                f'runtime.device: the model cannot train on "{accelerator.type}": {reason}. '
                'Set runtime.device = "cpu".'
            )
        return BackendChoice("loop", "one client at a time", build)

    def require_gpu_support(self) -> None:
        settings = ClientSettings(batch_size="full", autocast=self.settings.autocast)
        trial = replace(Trial.of_one_batch(self.model, self.examples), settings=settings)
        if reason := trial.failure_of(LoopBackend):
            raise InputError(
                f"runtime.device: the model or its loss fails on the GPU ({reason}). Create its "
                'tensors on the device of its inputs, or set runtime.device = "cpu".'
            )

    def for_evaluation(self, name: BackendName | Literal["auto"], device: torch.device) -> Backend:
        """For `predictions` alone, on a copy of the model. Only kernels make those faster."""
        may_compile = name in ("auto", "compiled") and device.type == "cpu"
        attempt = self._attempt("compiled") if may_compile else None
        build = attempt.build if isinstance(attempt, BackendChoice) else LoopBackend
        return build(self.model.copy_to(device), self.settings)

    def obstacle_to_own_loss(self, choice: BackendChoice) -> str | None:
        """Why a strategy's own loss cannot train under vmap, where a batched `choice` serves."""
        if choice.name == "vmap":
            return None
        attempt = _TOO_HEAVY if self._is_too_heavy else self._attempt("vmap")
        return attempt if isinstance(attempt, str) else None

    @property
    def _is_too_heavy(self) -> bool:
        is_heavy = self.model.traits.convolution_work > _HEAVY_CONVOLUTIONS
        return is_heavy and self.model.device.type == "cpu" and self.dp_sgd is None

    def _attempt(self, name: str) -> Attempt:
        if obstacle := self._obstacle_to_batching():
            return obstacle
        assert isinstance(self.examples, Samples)
        attempts = {"compiled": self._compiled, "fused": self._fused, "vmap": self._vmap}
        return attempts[name](self.examples)

    def _obstacle_to_batching(self) -> str | None:
        if not isinstance(self.examples, Samples):
            return "the inputs are not one tensor of one shape"
        if isinstance(self.model.task, PositionClassification | PositionRegression):
            return "a sample has a target for each position"
        return "autocast would round differently" if self.settings.autocast else None

    def _compiled(self, examples: Samples) -> Attempt:
        if self.dp_sgd is not None:
            return "its kernels do not clip each sample's gradient"
        if self.model.device.type != "cpu":
            return "it runs on a CPU, not on a GPU"
        if is_windows():
            return "its kernels are not made for Windows"
        if self.model.with_loss not in _COMPILED:  # a server and a node in one process share it
            _COMPILED[self.model.with_loss] = self._tried_kernels(examples)
        return _COMPILED[self.model.with_loss]

    def _tried_kernels(self, examples: Samples) -> Attempt:
        chain = chain_of(self.model, examples.inputs)
        if not (chain and can_compile(chain, self.model)):
            return _COMPILED_TAKES
        target = Target.of_host()
        build = tried = partial(CompiledBackend, chain=chain, target=target)
        if self.model.layout.dtype != torch.float64:
            # Only the trial needs float64 kernels, and narrow tiles compile in half the time.
            tried = partial(build, target=replace(target, registers=8))
        obstacle = Trial.of_two_clients(self.model, examples, _NARROWEST_TRIAL).disagreement(tried)
        return obstacle or BackendChoice("compiled", "kernels for this processor", build)

    def _fused(self, examples: Samples) -> Attempt:
        chain = chain_of(self.model, examples.inputs)
        if not (chain and (layers := batched_layers(chain, self.model))):
            return _FUSED_TAKES
        if self.dp_sgd is not None:
            return self._private("fused", partial(PrivateFused, chain=layers), examples)
        build = partial(FusedBackend, chain=layers)
        obstacle = Trial.of_two_clients(self.model, examples, _NARROWEST_TRIAL).disagreement(build)
        return obstacle or BackendChoice(
            "fused", "layers as batched products across clients", build
        )

    def _vmap(self, examples: Samples) -> Attempt:
        traits, batch = self.model.traits, self.settings.batch_size
        if traits.draws_random_numbers and not traits.has_hashed_dropout:
            return "the module draws random numbers, and each client needs its own seed"
        if traits.side_effect:
            return f"the module {traits.side_effect}"
        if unknown := sorted(traits.operations - EXACT_UNDER_VMAP):
            return f"it is not known to be exact for {abridge(unknown, 3)}"
        if self.dp_sgd is not None:
            return self._private("vmap", partial(PrivateVmap), examples)
        if traits.unreached and self.settings.weight_decay:
            return f"weight decay must pass over '{traits.unreached[0]}', which gets no gradient"
        affordable = min(_WIDEST_TRIAL, _TRIAL_BYTES // traits.bytes_per_example)
        width = max(_NARROWEST_TRIAL, affordable if batch == "full" else min(batch, affordable))
        obstacle = Trial.of_two_clients(self.model, examples, width).disagreement(VmapBackend)
        return obstacle or BackendChoice("vmap", "batched across clients", VmapBackend)

    def _private(self, name: BackendName, build: "partial[Any]", examples: Samples) -> Attempt:
        for mechanism in _PRIVATE_TRIALS:
            loop, lr = partial(PrivateLoop, mechanism=mechanism), 0.01 / min(1, mechanism.clip_norm)
            trial = Trial.of_two_clients(self.model, examples, 2, loop, lr)
            if obstacle := trial.disagreement(partial(build, mechanism=mechanism)):
                return obstacle
        reason = "DP-SGD, across clients and samples"
        return BackendChoice(name, reason, partial(build, mechanism=self.dp_sgd))

    def _loop(self, why: str) -> BackendChoice:
        if self.dp_sgd is not None:
            build = partial(PrivateLoop, mechanism=self.dp_sgd)
            return BackendChoice("loop", f"DP-SGD, sample by sample; {why}", build)
        return BackendChoice("loop", why, self._best_loop())

    def _best_loop(self) -> BackendFactory:
        model = self.model
        if model.device.type == "cuda" and not _ATTENTION.isdisjoint(model.traits.operations):
            fails = Trial.of_one_batch(model, self.examples).failure_of(StrictLoop)
            return LoopBackend if fails else StrictLoop
        if self._is_too_heavy:
            trial = replace(Trial.of_one_batch(model, self.examples[:2]), compares_training=False)
            return LoopBackend if trial.disagreement(with_channels_last) else with_channels_last
        return LoopBackend
