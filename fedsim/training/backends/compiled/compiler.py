"""A model's programs: its graphs between a job's samples and its loss, and the optimiser."""

import threading
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from fedsim.training.backends.compiled.kernels import memory, optimizers
from fedsim.training.backends.compiled.llvm.library import library_for
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.compiled.loops import Statement
from fedsim.training.backends.compiled.lowering import Lowering
from fedsim.training.backends.compiled.program import (
    BATCH,
    Argument,
    Field,
    KernelCall,
    Program,
    address_of,
)
from fedsim.training.backends.compiled.schedule import Schedule
from fedsim.training.backends.compiled.workspace import Workspace, outside
from fedsim.training.graphs.capture import Graph
from fedsim.training.graphs.clipping import clipped
from fedsim.training.graphs.steps import CapturedSteps
from fedsim.training.graphs.views import View
from fedsim.training.settings import ClientSettings


class Routine(Enum):
    """What to do with a job's samples."""

    TRAIN = auto()
    DESCEND = auto()
    """The same under plain SGD, on batches of one slice: no gradient is stored."""
    GRADIENT = auto()
    """Add up their gradient."""
    DIFFERENTIATE = auto()
    """The same in evaluation mode, and take the objective's norm."""
    STEP = auto()
    """There are none: take a step along the gradient that the job brings."""
    PREDICT = auto()

    @property
    def is_training(self) -> bool:
        return self not in (Routine.DIFFERENTIATE, Routine.PREDICT)


class Compiler:
    """Threads and back ends share it. Each program is made when it is first needed."""

    def __init__(
        self, steps: CapturedSteps, target: Target, trained: frozenset[str], clip_norm: float | None
    ) -> None:
        """With a `clip_norm`, it trains on single samples, whose gradients are clipped."""
        self.steps, self.trained, self._clip_norm = steps, trained, clip_norm
        self.space = Workspace(steps.model, trained, target)
        self.library = library_for(target, 8 * self.space.dtype.itemsize)
        self.lock = threading.RLock()
        self._of_graphs: WeakKeyDictionary[Graph, dict[bool, Program]] = WeakKeyDictionary()
        self._around: dict[Any, list[Program]] = {}

    def graph(self, routine: Routine, size: int, is_padded: bool) -> Graph:
        if routine is Routine.PREDICT:
            return self.steps.predictions(size)
        return self.steps.gradient(size, routine.is_training, self.trained, is_padded)

    def for_slice(self, routine: Routine, size: int, is_padded: bool) -> Program:
        graph, descends = self.graph(routine, size, is_padded), routine is Routine.DESCEND
        with self.lock:
            programs = self._of_graphs.setdefault(graph, {})
            if descends not in programs:
                programs[descends] = self._program(self._slice(graph, routine, size))
            return programs[descends]

    def around_slices(self, routine: Routine, settings: ClientSettings) -> list[Program]:
        """Those at a job's start, after each batch, and at its end."""
        with self.lock:
            if (routine, settings) not in self._around:
                step = self._step(settings)
                each = {Routine.TRAIN: step}.get(routine, [])
                end = {Routine.STEP: step, Routine.DIFFERENTIATE: [self._norm()]}.get(routine, [])
                if routine is not Routine.PREDICT:
                    end = end + self._store(settings)
                self._around[routine, settings] = [
                    self._program(calls) for calls in (self._load(settings), each, end)
                ]
            return self._around[routine, settings]

    def moments(self, settings: ClientSettings) -> View:
        """The optimiser's state."""
        count = 2 if settings.optimizer != "sgd" else 1 if settings.momentum else 0
        return View.whole(self.space.moments.base, (count * self.space.trained_size,))

    def _program(self, calls: Iterable[KernelCall]) -> Program:
        return Program(calls, self.library, self.space.dtype.itemsize)

    def _slice(self, graph: Graph, routine: Routine, size: int) -> list[KernelCall]:
        if self._clip_norm is not None and routine.is_training:
            graph = clipped(graph, self._clip_norm)
        space, schedule = self.space, Schedule(self.space, size)
        given = {"weight": space.weight, "shares": schedule.new((size,))}
        for name, values in self.steps.examples.whole()._asdict().items():
            if name == "inputs" or routine is not Routine.PREDICT:
                given[name] = self._take(schedule, name, values, size)
        weights = space.weight, Field("share"), Field("slice_weight"), space.rate, Field("minus_lr")
        step = space.step, Field("seed"), Field("position"), Field("seeds"), Field("done")
        schedule.call(
            memory.begin_slice(given["shares"], size, BATCH, *weights, *step), [given["shares"]]
        )
        descends = routine is Routine.DESCEND
        lowering = Lowering(graph, schedule, given, space.weights if descends else space.gradient)
        lowering.compute()
        result = loss = schedule.contiguous(lowering.in_memory(graph.result))
        if routine is Routine.PREDICT:
            place = Field("outputs"), result.size // size, result, Field("done"), BATCH
            schedule.call(memory.put_rows(*place))
            loss = space.weight
        buffers = {name: lowering.lasting(view) for name, view in graph.buffers.items()}
        additions = lowering.gradient_steps(space.rate if descends else None)
        schedule.call(
            memory.end_slice(
                address_of("loss"), loss, space.weight, address_of("fault"), space.flag
            )
        )
        if descends:
            schedule.call(
                optimizers.step_on_terms(
                    space.flat(space.weights), *self._terms(), Field("minus_lr")
                )
            )
        elif routine is not Routine.PREDICT:
            for call in self._cleared(space.flat(space.gradient)):
                schedule.call(call.unless("accumulates"))
        for add in additions:
            add()
        for name, values in buffers.items():
            schedule.copy(space.buffers[name], values)
        return schedule.finish()

    def _take(self, schedule: Schedule, name: str, examples: Tensor, size: int) -> View:
        taken = schedule.new((size, *examples.shape[1:]))
        arguments = (
            taken,
            size,
            examples[0].numel(),
            Field(name),
            Field("rows"),
            Field("done"),
            BATCH,
        )
        if examples.is_floating_point():
            schedule.call(memory.take_reals(*arguments), [taken])
        else:
            schedule.call(memory.take_integers(*arguments, address_of("fault")), [taken])
        return taken

    def _terms(self) -> tuple[Argument, ...]:
        return (
            self.space.flat(self.space.offset),
            Field("offset"),
            Field("curvature"),
            self.space.trained_size,
        )

    def _objective(self) -> tuple[Argument, ...]:
        space = self.space
        return space.flat(space.weights), space.flat(space.gradient), *self._terms()

    def _norm(self) -> KernelCall:
        return optimizers.gradient_norm(*self._objective(), address_of("norm"))

    def _step(self, settings: ClientSettings) -> list[KernelCall]:
        limit = float(settings.clip_norm or 0)
        shared = *self._objective(), Field("norm"), limit, Field("minus_lr"), self.space.moments
        if settings.optimizer == "sgd":
            step = optimizers.sgd(*shared, float(settings.momentum), int(settings.nesterov))
        else:
            decays = map(float, (settings.decoupled_decay, *settings.betas))
            step = optimizers.adam(*shared, *decays, Field("step"))
        return [self._norm(), step] if limit else [step]

    def _load(self, settings: ClientSettings) -> list[KernelCall]:
        space, moments = self.space, self.moments(settings)
        calls = []
        if not settings.is_plain_sgd:  # a client that diverged has left its padding without numbers
            calls += self._cleared(space.flat(space.weights))
        calls += self._cleared(space.flat(space.offset).narrow(0, 0, space.lanes))
        calls += [c.when("gradient_in") for c in self._cleared(space.flat(space.gradient))]
        if moments.size:
            calls += [call.unless("moments_in") for call in self._cleared(moments)]
        sources = {"start": space.weights, "offset": space.offset, "gradient_in": space.gradient}
        sources |= {"buffers_in": space.buffers, "moments_in": {"": moments}}
        for field, stored in sources.items():
            calls += self._for_each(
                field, stored, lambda schedule, own, other: schedule.copy(own, other)
            )
        return calls

    def _store(self, settings: ClientSettings) -> list[KernelCall]:
        space = self.space
        targets = {"result": space.weights, "gradient_out": space.gradient}
        targets |= {"buffers_out": space.buffers, "moments_out": {"": self.moments(settings)}}
        calls = self._for_each("sum", space.weights, self._add_change)
        for field, stored in targets.items():
            calls += self._for_each(
                field, stored, lambda schedule, own, other: schedule.copy(other, own)
            )
        return calls

    def _add_change(self, schedule: Schedule, weights: View, total: View) -> None:
        """total += weight * (weights - start)."""
        (start,), (weight,) = outside("start", [total]), outside("weight", [self.space.weight])
        start, change = start._replace(offset=total.offset), schedule.new(total.shape)
        if weights.strides[-1:] not in ((), (0,), (1,)):
            weights = schedule.copy_of(weights)
        scaled = schedule.new(total.shape)
        schedule.assign(Statement(change, "sub", (weights, start)), waits=True)
        schedule.assign(Statement(scaled, "mul", (change, weight.expand(total.shape))), waits=True)
        schedule.copy(total, scaled, "add")

    def _for_each(
        self, field: str, stored: dict[str, View], act: Callable[[Schedule, View, View], None]
    ) -> list[KernelCall]:
        """On each of these tensors and its like at the job's `field`, if there is one."""
        schedule = Schedule(self.space)
        for own, other in zip(stored.values(), outside(field, stored.values()), strict=True):
            if own.size:
                act(schedule, own, other)
        return [call.when(field) for call in schedule.finish()]

    def _cleared(self, view: View) -> list[KernelCall]:
        schedule = Schedule(self.space)
        schedule.fill(view, 0)
        return schedule.finish()
