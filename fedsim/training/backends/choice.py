"""Choosing a back end. A fast one must accept the module's structure, and then match the loop."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch

from fedsim.core.errors import InputError, abridge
from fedsim.core.systems import is_windows
from fedsim.data.samples import ClientData, Samples, SampleStore
from fedsim.training.backends.base import Backend
from fedsim.training.backends.compiled.backend import CompiledBackend, Compilers
from fedsim.training.backends.compiled.compiler import Routine
from fedsim.training.backends.compiled.machine import bytes_read
from fedsim.training.backends.fused.backend import FusedBackend
from fedsim.training.backends.loop.backend import LoopBackend, StrictLoop, with_channels_last
from fedsim.training.backends.loop.offloaded import OffloadedBackend
from fedsim.training.backends.private.compiled import PrivateCompiled
from fedsim.training.backends.private.loop import PrivateLoop
from fedsim.training.backends.private.mechanism import DPSGD
from fedsim.training.backends.private.stacked import PrivateFused, PrivateVmap
from fedsim.training.backends.trial import BackendFactory, Trial
from fedsim.training.backends.vmap.backend import VmapBackend
from fedsim.training.backends.vmap.exact_operations import EXACT_UNDER_VMAP
from fedsim.training.comparison import failure
from fedsim.training.graphs.steps import CapturedSteps
from fedsim.training.graphs.tracer import is_exact
from fedsim.training.model import Model
from fedsim.training.module_with_loss import ModuleWithLoss
from fedsim.training.position_tasks import PositionTask
from fedsim.training.probing.operations import CHECKPOINTING, CUSTOM_FUNCTION
from fedsim.training.settings import ClientSettings

BackendName = Literal["compiled", "fused", "vmap", "loop"]

# Past this many multiplications an example, a CPU is kept busy by one client's convolutions, and
# the grouped ones that vmap turns them into are slower.
_HEAVY_CONVOLUTIONS = 2_000_000
# Under vmap a module may act on its batch's size, so the trial takes the real one if it is cheap.
_NARROWEST_TRIAL, _WIDEST_TRIAL, _TRIAL_BYTES = 4, 64, 2**20
# Unclipped, and then with every sample clipped.
_PRIVATE_TRIALS = DPSGD(1e30, 0), DPSGD(1e-3, 0)
# Where two kernels round an input of a ReLU to different signs, a gradient changes by up to 1%.
_SLACK_IN_FLOAT32 = 50
_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_TOO_HEAVY = "large convolutions gain nothing from batching on a CPU"
# Each thread of the kernels has a copy of the weights, and each graph one of those that are frozen.
_MOST_TRAINED_BYTES, _MOST_FROZEN_BYTES = 2**28, 2**25
# The kernels give a client one core, which is too little for steps that keep this many bytes.
_HEAVY_STEP_BYTES, _CORES_FOR_A_HEAVY_STEP = 2**23, 4
_CAPTURED_TRIAL_BYTES = 2**26
_MOST_BYTES_FOR_A_SAMPLE = 2**20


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
    data: ClientData | None = None
    cohort_size: int | None = None
    """These two are the node's, where they are known."""

    def choose(self, name: BackendName | Literal["auto"]) -> BackendChoice:
        if name == "loop":
            return self._loop("one client at a time, as asked")
        if name != "auto":
            if isinstance(attempt := self._attempt(name), str):
                raise InputError(f'runtime.backend: "{name}" cannot serve: {attempt}. Use "auto".')
            return attempt
        first = "compiled" if self.model.device.type == "cpu" else "fused"
        attempt = (first == "compiled" and self._why_kernels_are_slower()) or self._attempt(first)
        if not isinstance(attempt, str):
            return attempt
        obstacle = attempt
        if self._is_too_heavy and not self._obstacle_to_batching():
            return self._loop(f"not {first}: {obstacle}; and {_TOO_HEAVY}")
        for slower in ("fused", "vmap")[first == "fused" :]:
            if not isinstance(attempt := self._attempt(slower), str):
                return replace(attempt, reason=f"{attempt.reason}; not {first}: {obstacle}")
        more = "" if attempt == obstacle else f"; not vmap: {attempt}"
        return self._loop(f"not {first}: {obstacle}{more}")

    def offloaded(self, accelerator: torch.device) -> BackendChoice:
        """The accelerator must give the CPU's gradient, step and buffers, or the run is refused."""
        build, traits = partial(OffloadedBackend, accelerator=accelerator), self.model.traits
        repeats = traits.has_hashed_dropout or not traits.draws_random_numbers
        trial = replace(Trial.of_one_batch(self.model, self.examples), compares_training=repeats)
        if reason := trial.disagreement(build, _SLACK_IN_FLOAT32):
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

    def _why_kernels_are_slower(self) -> str | None:
        traits, batch = self.model.traits, self.settings.batch_size
        if self.dp_sgd is not None and bytes_read(self.model.module) > max(
            _MOST_BYTES_FOR_A_SAMPLE, traits.bytes_per_example
        ):
            return "each sample would read all the weights from memory"
        step_bytes = (_WIDEST_TRIAL if batch == "full" else batch) * traits.bytes_per_example
        most = torch.get_num_threads() // _CORES_FOR_A_HEAVY_STEP
        is_few = self.cohort_size is not None and self.cohort_size <= most
        return "it would leave cores idle" if is_few and step_bytes > _HEAVY_STEP_BYTES else None

    def _attempt(self, name: str) -> Attempt:
        if self.settings.autocast:
            return "autocast would round differently"
        attempt = {"compiled": self._compiled, "fused": self._fused, "vmap": self._vmap}[name]
        return (name != "compiled" and self._obstacle_to_batching()) or attempt()

    def _obstacle_to_batching(self) -> str | None:
        if not isinstance(self.examples, Samples):
            return "the inputs are not one tensor of one shape"
        if isinstance(self.model.task, PositionTask):
            return "a sample has a target for each position"
        return None

    def _obstacle_to_repeating(self) -> str | None:
        """What keeps one pass of the module from standing for many."""
        traits = self.model.traits
        if traits.draws_random_numbers and not traits.has_hashed_dropout:
            return "the module draws random numbers, and each client needs its own seed"
        if traits.side_effect:
            return f"the module {traits.side_effect}"
        if traits.unreached and self.settings.weight_decay and self.dp_sgd is None:
            return f"weight decay must pass over '{traits.unreached[0]}', which gets no gradient"
        return None

    def _obstacle_to_capture(self) -> str | None:
        traits, values = self.model.traits, list(self.model.with_loss.parameters())
        if not self.examples.has_fixed_shapes:
            return "the samples differ in shape"
        if traits.may_branch:
            return "the module reads the values of tensors, and so may branch on its data"
        if unseen := traits.operations & {CUSTOM_FUNCTION, CHECKPOINTING}:
            return f"the module has {min(unseen)}"
        if self.model.layout.dtype not in (torch.float32, torch.float64):
            return "the module is in half precision"
        if sum(value.nbytes for value in values if not value.requires_grad) > _MOST_FROZEN_BYTES:
            return f"the module has over {_MOST_FROZEN_BYTES // 2**20} MB of frozen weights"
        if sum(value.nbytes for value in values) > _MOST_TRAINED_BYTES:
            return f"the module has over {_MOST_TRAINED_BYTES // 2**20} MB of weights"
        return self._obstacle_to_repeating()

    def _compiled(self) -> Attempt:
        if self.model.device.type != "cpu":
            return "it runs on a CPU, not on a GPU"
        if is_windows():
            return "its kernels are not made for Windows"
        if obstacle := self._obstacle_to_capture():
            return obstacle
        if self.dp_sgd is not None:
            return self._private_kernels()
        if self.model.with_loss not in _COMPILED:  # a server and a node in one process share it
            _COMPILED[self.model.with_loss] = self._tried_kernels()
        attempt = _COMPILED[self.model.with_loss]
        if isinstance(attempt, str) or self.data is None:
            return attempt
        backend = attempt.build(self.model, self.settings)
        assert isinstance(backend, CompiledBackend)
        return backend.obstacle(self.data, Routine.TRAIN) or attempt

    def _tried_kernels(self) -> Attempt:
        if isinstance(steps := self._steps, str):
            return steps
        build = partial(CompiledBackend, compilers=Compilers(steps))
        return self._tried("compiled", "kernels for this processor", build)

    def _private_kernels(self) -> Attempt:
        if obstacle := self._obstacle_to_batching() or self._obstacle_to_clipping():
            return obstacle
        if isinstance(steps := self._steps, str):
            return steps
        return self._private("compiled", partial(PrivateCompiled, compilers=Compilers(steps)))

    def _obstacle_to_clipping(self) -> str | None:
        if not self.model.task.per_example:
            return "under DP-SGD it takes only the built-in losses"
        samples = None if self.data is None else self.data.samples
        if isinstance(samples, Samples) and not all(map(is_exact, samples.tensors)):
            return "its samples have integers beyond 16 million"
        return None

    def _fused(self) -> Attempt:
        if isinstance(steps := self._obstacle_to_capture() or self._steps, str):
            return steps
        if self.dp_sgd is None:
            return self._tried(
                "fused", "one graph across clients", partial(FusedBackend, steps=steps)
            )
        return self._obstacle_to_clipping() or self._private(
            "fused", partial(PrivateFused, steps=steps)
        )

    @cached_property
    def _steps(self) -> CapturedSteps | str:
        made: list[CapturedSteps] = []
        return failure(lambda: made.append(CapturedSteps(self.model, self.examples))) or made[0]

    def _tried(self, name: BackendName, reason: str, build: BackendFactory) -> Attempt:
        """A graph is of one precision, so the trial is in that. With the run's own size of batch,
        if that is cheap, it makes the graphs that the run will use.
        """
        width = self._trial_width(_CAPTURED_TRIAL_BYTES)
        width = width if width == self.settings.batch_size else _NARROWEST_TRIAL
        settings = ClientSettings(batch_size=width)
        trial = Trial.of_two_clients(self.model, self.examples, width, settings=settings)
        return trial.disagreement(build, self._slack) or BackendChoice(name, reason, build)

    @property
    def _slack(self) -> float:
        return _SLACK_IN_FLOAT32 if self.model.layout.dtype == torch.float32 else 1

    def _trial_width(self, most_bytes: int) -> int:
        affordable = min(_WIDEST_TRIAL, most_bytes // self.model.traits.bytes_per_example)
        batch = affordable if self.settings.batch_size == "full" else self.settings.batch_size
        return max(_NARROWEST_TRIAL, min(batch, affordable))

    def _vmap(self) -> Attempt:
        if obstacle := self._obstacle_to_repeating():
            return obstacle
        if unknown := sorted(self.model.traits.operations - EXACT_UNDER_VMAP):
            return f"it is not known to be exact for {abridge(unknown, 3)}"
        if self.dp_sgd is not None:
            return self._private("vmap", partial(PrivateVmap))
        trial = Trial.of_two_clients(self.model, self.examples, self._trial_width(_TRIAL_BYTES))
        return trial.disagreement(VmapBackend) or BackendChoice(
            "vmap", "batched across clients", VmapBackend
        )

    def _private(self, name: BackendName, build: "partial[Any]") -> Attempt:
        settings = ClientSettings(batch_size=2) if name != "vmap" else None
        for mechanism in _PRIVATE_TRIALS:
            loop, lr = partial(PrivateLoop, mechanism=mechanism), 0.01 / min(1, mechanism.clip_norm)
            trial = Trial.of_two_clients(self.model, self.examples, 2, loop, lr, settings)
            slack = self._slack if settings else 1
            if obstacle := trial.disagreement(partial(build, mechanism=mechanism), slack):
                return obstacle
        reason = (
            f"DP-SGD, {'sample by sample' if name == 'compiled' else 'across clients and samples'}"
        )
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
