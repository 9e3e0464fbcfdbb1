"""The graphs of one model, each captured when it is first needed."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.data.samples import Collated, Samples, SampleStore
from fedsim.training.dropout import HashedDropout
from fedsim.training.graphs.capture import Graph, capture_gradient, capture_predictions, repeated
from fedsim.training.graphs.nodes import NotCapturedError
from fedsim.training.graphs.rows import Rows
from fedsim.training.model import Model
from fedsim.training.position_tasks import PositionTask
from fedsim.training.probing.operations import Calls

_PLAIN_SIZE = 2


class CapturedSteps:
    """A graph holds what the user's Python did once, for one size of batch.

    So her code is watched for another size, and for a number that a callback has changed since.
    """

    def __init__(self, model: Model, examples: SampleStore) -> None:
        cpu = torch.device("cpu")
        self.model, self._given = model.copy_to(cpu), examples
        self._batch = examples.whole().map(Tensor.cpu)
        self.rows = Rows(self._batch.inputs, model.layout.dtype)
        self.examples = Samples(*self.rows.joined(self._batch))
        """As a graph takes them."""
        if isinstance(task := self.model.task, PositionTask):
            self.model.with_loss.task = replace(task, keeps_shapes=True)
        self._lock = threading.RLock()
        self._graphs: dict[bool, dict[Any, Graph | str]] = {True: {}, False: {}}
        self._calls: dict[bool, object] = {}
        self._by_size: dict[bool, dict[int, object]] = {True: {}, False: {}}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self._given)

    def gradient(
        self, size: int, training: bool, trained: frozenset[str], is_padded: bool
    ) -> Graph:
        def capture() -> Graph:
            batch = self._batch_of(size)
            return capture_gradient(self.model, batch, self.rows, training, trained, is_padded)

        return self._cached(training, (size, trained, is_padded), capture)

    def predictions(self, size: int) -> Graph:
        return self._cached(
            False, size, lambda: capture_predictions(self.model, self._batch_of(size), self.rows)
        )

    def refresh(self, training: bool) -> None:
        """Forget this mode's graphs if the user's code no longer does what they hold."""
        if self.model.traits.runs_users_code:
            with self._lock:
                calls = self._calls_in(training, _PLAIN_SIZE, with_shapes=True)
                if calls != self._calls.get(training):
                    # A recurrent layer makes further calls once, after a capture has run it.
                    calls = self._calls_in(training, _PLAIN_SIZE, with_shapes=True)
                if calls != self._calls.setdefault(training, calls):
                    self._calls[training] = calls
                    self._graphs[training], self._by_size[training] = {}, {}

    def may_cut(self, training: bool, sizes: Iterable[int] | Integers) -> bool:
        """Whether an example's outputs are the same in a batch of any of these sizes."""
        traits = self.model.traits
        if traits.mixes_examples if training else traits.mixes_examples_in_evaluation:
            return False
        if not traits.reads_batch_size:
            return True
        with self._lock:
            known = self._by_size[training]
            for size in (_PLAIN_SIZE, *map(int, sizes)):
                if size not in known:
                    calls = self._calls_in(training, size, with_shapes=False)
                    known[size] = calls if size == _PLAIN_SIZE else calls == known[_PLAIN_SIZE]
                if not known[size]:
                    return False
        return True

    def _batch_of(self, size: int) -> Collated:
        return repeated(self.examples.whole(), size)

    def _cached(self, training: bool, key: object, capture: Callable[[], Graph]) -> Graph:
        with self._lock:
            if key not in self._graphs[training]:
                try:
                    self._graphs[training][key] = capture()
                except NotCapturedError as error:  # which may have taken seconds to find
                    self._graphs[training][key] = str(error)
            if isinstance(graph := self._graphs[training][key], str):
                raise NotCapturedError(graph)
            return graph

    @torch.no_grad()
    def _calls_in(self, training: bool, size: int, with_shapes: bool) -> object:
        batch, owner = repeated(self._batch, size), self.model.with_loss
        self.model.set_mode(training, size)
        known = [
            *batch.leaves(),
            *map(owner.tensor, self.model.layout.buffer_names),
            *owner.parameters(),
        ]
        with HashedDropout(None), Calls(known, with_shapes) as calls:
            try:
                owner(*batch)
            except Exception as error:  # as it may on a batch that it would never get
                return repr(error)
        return calls.made
