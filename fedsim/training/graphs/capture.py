"""A model's step on a batch of one size as a graph, with the gradient that autograd gives."""

import threading
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedsim.data.samples import Collated
from fedsim.training.dropout import HashedDropout, MaskKeys
from fedsim.training.graphs.nodes import Input, Mask, Node, NotCapturedError, in_order, leaf
from fedsim.training.graphs.rows import Rows
from fedsim.training.graphs.tracer import Tracer
from fedsim.training.graphs.views import View
from fedsim.training.model import Model

_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True, eq=False)
class Graph:
    """Its inputs are the model's tensors, "inputs", "targets", "shares" and "weight"."""

    result: View
    """The loss, or for predictions the outputs."""
    gradients: dict[str, View]
    """Of the loss times "weight". A parameter that gets no gradient is left out."""
    buffers: dict[str, View]
    """The new values of those that change."""

    @cached_property
    def _sorted(self) -> tuple[list[Node], Counter[Node]]:
        return in_order([self.result, *self.gradients.values(), *self.buffers.values()])

    @property
    def nodes(self) -> list[Node]:
        return self._sorted[0]

    @property
    def uses(self) -> Counter[Node]:
        return self._sorted[1]


def repeated(examples: Collated, size: int) -> Collated:
    """A new batch of this size."""
    return examples.map(lambda values: values[np.arange(size) % len(values)])


def capture_gradient(
    model: Model,
    batch: Collated,
    rows: Rows,
    training: bool,
    trained: Collection[str],
    is_padded: bool,
) -> Graph:
    """With `is_padded`, the loss weighs each example by its entry of "shares"."""
    size, layout = len(batch.targets), model.layout
    tracer = Tracer(layout.dtype)
    inputs, targets = (_given(tracer, *named) for named in batch._asdict().items())
    shares = _given(tracer, "shares", torch.full((size,), 1 / size, dtype=layout.dtype))
    weight = _given(tracer, "weight", torch.ones((), dtype=layout.dtype))
    weights, buffers = _state(tracer, model)
    before, by_name = (
        list(map(tracer.read, buffers)),
        dict(zip(layout.parameters.names, weights, strict=True)),
    )
    leaves = {name: value.requires_grad_() for name, value in by_name.items() if name in trained}
    model.set_mode(training, size)
    with torch.enable_grad(), _tracing(tracer):
        with HashedDropout(_CapturedMasks(tracer)):
            samples = rows.split(inputs), targets, shares if is_padded else None
            loss, buffers = model.loss(weights, buffers, *samples)
        found = torch.autograd.grad(loss.reshape(()), [*leaves.values()], weight, allow_unused=True)
    gradients = {n: tracer.read(g) for n, g in zip(leaves, found, strict=True) if g is not None}
    after = zip(layout.buffer_names, before, map(tracer.read, buffers), strict=True)
    changed = {name: new for name, old, new in after if new != old}
    return Graph(tracer.read(loss.detach().reshape(())), gradients, changed)


def capture_predictions(model: Model, batch: Collated, rows: Rows) -> Graph:
    tracer = Tracer(model.layout.dtype)
    inputs, (weights, buffers) = _given(tracer, "inputs", batch.inputs), _state(tracer, model)
    model.set_mode(False, len(inputs))
    # Any mode of functions also keeps attention off its fused path, which has no rule.
    with torch.no_grad(), _tracing(tracer), HashedDropout(None):
        outputs = model.outputs(weights, buffers, rows.split(inputs))
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != inputs.shape[:1]:
        raise NotCapturedError("its outputs are not one tensor with a row for each sample")
    if outputs.dtype != model.layout.dtype:
        raise NotCapturedError("its outputs are no scores")
    return Graph(tracer.read(outputs), {}, {})


def _given(tracer: Tracer, name: str, values: Tensor, is_state: bool = False) -> Tensor:
    if values.dtype not in (tracer.dtype, torch.int64):
        raise NotCapturedError(f"its {name} are of {values.dtype}")
    tensor = values.detach().clone(memory_format=torch.contiguous_format)
    tracer.given(tensor, leaf("input", tensor.shape, Input(name, is_state)))
    return tensor


def _state(tracer: Tracer, model: Model) -> tuple[list[Tensor], list[Tensor]]:
    weights, buffers = (
        [_given(tracer, name, model.with_loss.tensor(name), is_state=True) for name in names]
        for names in (model.layout.parameters.names, model.layout.buffer_names)
    )
    return weights, buffers


@contextmanager
def _tracing(tracer: Tracer) -> Iterator[None]:
    """PyTorch's fused attention and oneDNN's recurrent layers would each be one operator."""
    with (
        _ONE_AT_A_TIME,  # these settings are the whole process's
        warnings.catch_warnings(action="ignore"),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False),
        tracer,
    ):
        yield


class _CapturedMasks(MaskKeys):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def masks(self, call: int, rate: float, shape: Sequence[int], like: Tensor) -> Tensor:
        ones = like.new_ones(1, *shape)
        self._tracer.given(ones, leaf("mask", ones.shape, Mask(call, rate)))
        return ones
