"""Training steps as CUDA graphs, which launch all of a step's kernels in one call.

A graph knows only addresses. So the stack and the batch are copied to memory that stays in place,
and a step does all its work there. The first step of each shape runs as usual, which also warms
the libraries up. The second is captured, and from then on replayed. Both launch the same kernels,
so a result does not depend on which steps were replayed.
"""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedsim.training.backends.stacked.stack import Stack
from fedsim.training.batches import Batch
from fedsim.training.comparison import failure

logger = logging.getLogger(__name__)

# Unequal clients give a shape for each number of them that is still stepping.
_MOST_SHAPES = 512


@dataclass
class _Step:
    batch: Batch
    graph: torch.cuda.CUDAGraph | None = None


class Replay:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory: dict[Hashable, Tensor] = {}
        self._steps: dict[Hashable, _Step] = {}
        self._is_possible = True

    def hold(self, stack: Stack) -> Stack:
        """The same values, in the memory that the graphs work on. The next call overwrites it."""
        return stack.mapped(self._held)

    def run(
        self, step: Callable[[Batch, Stack], None], batch: Batch, stack: Stack, variant: Hashable
    ) -> None:
        """`step` changes only the held `stack`, and does the same for each value of `variant`."""
        held = replace(
            batch,
            inputs=self._held("inputs", batch.inputs),
            targets=self._held("targets", batch.targets),
            shares=self._held("shares", batch.shares),
        )
        shape = variant, stack.form, batch.inputs.shape, batch.targets.shape, batch.is_padded
        if (known := self._steps.get(shape)) is None:
            step(held, stack)
            if len(self._steps) == _MOST_SHAPES:
                self._steps.clear()
            self._steps[shape] = _Step(held)
            return
        known.batch.keys.renew(batch.keys.seeds)
        if known.graph is None and self._is_possible:
            known.graph = self._captured(lambda: step(known.batch, stack))
        if known.graph is None:
            step(known.batch, stack)
        else:
            known.graph.replay()

    def _held(self, role: Hashable, values: Tensor) -> Tensor:
        place = role, values.dtype
        if place not in self._memory or len(self._memory[place]) < values.numel():
            if place in self._memory:
                self._steps.clear()
            self._memory[place] = values.new_empty(values.numel())
        held = self._memory[place][: values.numel()].view(values.shape)
        if held.data_ptr() == values.data_ptr():
            return held
        # When the first clients have left, the others lie further on in the same memory.
        return held.copy_(values.clone() if values.storage_offset() else values)

    def _captured(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
        """None if the step cannot be captured. Either way nothing has run."""
        graph = torch.cuda.CUDAGraph()
        # No graph leaves a result in its own memory, so all can use the same.
        pool = next((own.graph.pool() for own in self._steps.values() if own.graph), None)
        # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than a step.
        with torch.cuda.stream(self._stream), _without_waits():
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                reason = failure(step)
            finally:
                graph.capture_end()
        if reason is not None:
            logger.info("Training steps are not replayed as CUDA graphs: %s.", reason)
            self._is_possible = False
        return graph if reason is None else None

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)


@contextmanager
def _without_waits() -> Iterator[None]:
    """A wait for the GPU raises before CUDA sees it, which would leave the capture half open."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
