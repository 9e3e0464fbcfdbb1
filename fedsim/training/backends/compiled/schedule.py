"""The steps of a program in their order, with loops fused as they come, and its plan of memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fedsim.training.backends.compiled.loops import Loop, Statement
from fedsim.training.backends.compiled.program import Buffer, KernelCall
from fedsim.training.backends.compiled.workspace import Workspace
from fedsim.training.graphs.nodes import number
from fedsim.training.graphs.views import View


@dataclass(eq=False)
class _Step:
    reads: Sequence[View]
    writes: Sequence[View]
    calls: Callable[[], Iterable[KernelCall]]
    """Asked once all buffers have their places."""
    position: float | None = None


class Schedule:
    def __init__(self, space: Workspace, batch: int = 1) -> None:
        self.space, self._batch = space, batch
        self._steps: list[Loop | _Step] = []
        self._writers: dict[Buffer, Loop | _Step] = {}
        """The last of each buffer."""
        self._copies: dict[View, View] = {}

    def new(self, shape: Sequence[int]) -> View:
        return View.whole(Buffer(math.prod(shape)), shape)

    def add(
        self,
        reads: Sequence[View],
        writes: Sequence[View],
        calls: Callable[[], Iterable[KernelCall]],
    ) -> None:
        step = _Step(reads, writes, calls)
        for view in (*reads, *writes):
            self._settle(view)
        self._append(step)
        self._writers.update((view.base, step) for view in writes)

    def call(self, call: KernelCall, writes: Sequence[View] = ()) -> None:
        reads = [argument for argument in call.arguments if isinstance(argument, View)]
        self.add(reads, writes, lambda: [call])

    def assign(self, statement: Statement, waits: bool = False, is_apart: bool = False) -> None:
        """It joins the loop that computes its latest argument, if it can.

        If it `waits`, it joins its one reader instead. If it `is_apart` from all that was written
        to its buffer, it need not follow that.
        """
        loop, target = Loop([statement]), statement.target.base
        self._settle(statement.target)
        for view in statement.arguments:
            earlier = self._writers.get(view.base)
            if isinstance(earlier, Loop) and earlier.position is None and earlier is not loop:
                if earlier.absorb(loop):
                    loop = earlier
                    self._now_writes(loop, loop.statements[:-1])
                else:
                    self._place(earlier)
        if not waits:
            before = None if is_apart else self._writers.get(target)
            loop = self._place(loop, math.inf if target.place is not None else _position(before))
        self._now_writes(loop, [statement])

    def copy(self, target: View, source: View, how: str = "set") -> None:
        self.assign(Statement(target, "copy", (source.expand(target.shape),), how))

    def fill(self, target: View, value: float, before: View | None = None) -> None:
        """Just `before` the step that computes this view, which may then write to the target."""
        loop = Loop([Statement(target, "copy", (number(value).expand(target.shape),))])
        if before is not None:
            self._settle(before)
        following = None if before is None else self._writers.get(before.base)
        self._append(loop)
        if isinstance(following, Loop):
            loop.position = _position(following) - 0.5
        self._writers[target.base] = loop

    def contiguous(self, view: View) -> View:
        return view if view.is_contiguous else self.copy_of(view)

    def copy_of(self, view: View) -> View:
        """A contiguous one, made once."""
        if view not in self._copies:
            self._copies[view] = self.new(view.shape)
            self.copy(self._copies[view], view)
        return self._copies[view]

    def settle_all(self) -> None:
        """Before what the waiting loops read is overwritten."""
        for loop in list(self._writers.values()):
            if isinstance(loop, Loop) and loop.position is None:
                self._settle(loop.statements[-1].target)

    def finish(self) -> list[KernelCall]:
        steps = sorted(self._steps, key=_position)
        needed = {view.base for step in steps for view in step.reads}
        needed |= {buffer for buffer in self._writers if buffer.place is not None}
        self._plan_memory(steps, needed)
        calls: list[KernelCall] = []
        for step in steps:
            if isinstance(step, _Step):
                calls += step.calls()
            elif step.results(needed):
                calls += step.calls(self.space, needed, self._batch)
        return calls

    def _settle(self, view: View) -> None:
        writer = self._writers.get(view.base)
        if isinstance(writer, Loop) and writer.position is None:
            self._place(writer)

    def _place(self, loop: Loop, after: float = -1) -> Loop:
        writers = (self._writers.get(view.base) for view in loop.reads)
        latest = max((w for w in writers if w is not loop), key=_position, default=None)
        if isinstance(latest, Loop) and _position(latest) > after and latest.absorb(loop):
            self._now_writes(latest, loop.statements)
            return latest
        self._append(loop)
        return loop

    def _now_writes(self, loop: Loop, statements: list[Statement]) -> None:
        for each in statements:
            writer = self._writers.get(each.target.base)
            if writer is None or writer.position is None or _position(writer) <= _position(loop):
                self._writers[each.target.base] = loop

    def _append(self, step: Loop | _Step) -> None:
        step.position = len(self._steps)
        self._steps.append(step)

    def _plan_memory(self, steps: list[Loop | _Step], needed: set[Buffer]) -> None:
        """A buffer takes the place of the last one of its size to be freed, which is warm."""
        touched = [
            {view.base: None for view in (*step.reads, *_writes(step, needed))} for step in steps
        ]
        last = {b: n for n, bases in enumerate(touched) for b in bases if type(b) is Buffer}
        last = {buffer: n for buffer, n in last.items() if buffer.place is None}
        free, lowest, space = defaultdict[int, list[int]](list), 0, self.space
        for n, bases in enumerate(touched):
            buffers = [(b, space.whole_lines(b.size) + space.line) for b in bases if b in last]
            for buffer, size in buffers:
                if buffer.place is None:
                    lowest -= 0 if free[size] else size
                    buffer.place = free[size].pop() if free[size] else lowest
            for buffer, size in buffers:
                if last[buffer] == n:
                    free[size].append(buffer.place)
        space.below = max(space.below, -lowest)


def _writes(step: Loop | _Step, needed: set[Buffer]) -> Sequence[View]:
    return step.writes if isinstance(step, _Step) else [s.target for s in step.results(needed)]


def _position(step: Loop | _Step | None) -> float:
    return -1 if step is None or step.position is None else step.position
