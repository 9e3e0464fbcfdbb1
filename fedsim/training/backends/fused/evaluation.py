"""A graph for many clients at once, by PyTorch's operators, on any device.

Every array gets leading axes: the clients' and, under DP-SGD, the samples'. A convolution is then
one batched product over the unfolded patches.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedsim.core.accelerators import uploaded
from fedsim.training.dropout import MaskKeys
from fedsim.training.graphs.capture import Graph
from fedsim.training.graphs.nodes import REDUCTIONS, Node
from fedsim.training.graphs.views import Shape, View

_CONSTANTS: WeakKeyDictionary[Node, dict[torch.device, Tensor]] = WeakKeyDictionary()
_FOR_NUMBERS: dict[str, Any] = {"maximum": torch.clamp_min, "minimum": torch.clamp_max}
_SWAPPED: dict[str, Callable[[Tensor, float], Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "mul", "eq", "ne")},
    "lt": torch.gt,
    "le": torch.ge,
    "sub": torch.rsub,
}


class Evaluation:
    def __init__(
        self, graph: Graph, given: dict[Any, Tensor], keys: MaskKeys, left_out: Collection[Node]
    ) -> None:
        """`given` has the graph's inputs, by their options. The nodes `left_out` are products."""
        self._given, self._keys, self._like = given, keys, given["shares", False]
        self._leading = tuple(self._like.shape[:-1])
        self._values: dict[Node, Tensor] = {}
        self._matrices: dict[Node, dict[tuple[View, int], Tensor]] = {}
        unread = Counter(graph.uses)
        for node in graph.nodes:
            if node.op != "number" and node not in left_out:
                self._values[node] = self._computed(node)
                for view in node.inputs:
                    unread[view.base] -= 1
                    if not unread[view.base]:
                        self._values.pop(view.base, None)
                        self._matrices.pop(view.base, None)

    def read(self, view: View) -> Tensor:
        """With a length of 1 on the leading axes along which it is the same."""
        found = self._read(view)
        return found if found.dtype == self._like.dtype else found.to(self._like.dtype)

    def operands(self, product: Node) -> tuple[Tensor, Tensor]:
        """As `[*leading, batch, rows, terms]` and `[*leading, batch, terms, columns]`."""
        (left, right), (rows, terms) = product.inputs, product.options
        return self._matrix(left, rows), self._matrix(right, terms)

    def _read(self, view: View) -> Tensor:
        node, axes = view.base, len(self._leading)
        if node.op == "number":
            return self._like.new_full((1,) * axes + view.shape, node.options)
        return strided(self._values[node], axes, view)

    def _computed(self, node: Node) -> Tensor:
        axes = len(self._leading)
        if node.op == "input":
            return self._given[node.options].to(self._like.dtype).contiguous()
        if node.op == "constant":
            on_devices = _CONSTANTS.setdefault(node, {})
            if (device := self._like.device) not in on_devices:
                on_devices[device] = uploaded(node.options.numpy(), device, self._like.dtype)
            return on_devices[device].view((1,) * axes + node.shape)
        if node.op == "mask":
            masks = self._keys.masks(node.options.call, node.options.rate, node.shape, self._like)
            return masks.view(self._leading + node.shape)
        result: Tensor
        if node.op in REDUCTIONS:
            summed = [axes + axis for axis, n in enumerate(node.shape) if n == 1]
            result = getattr(torch, node.op)(self.read(node.inputs[0]), summed, keepdim=True)
        elif node.op == "product":
            result = torch.einsum("...mk,...kn->...mn", *self.operands(node))
        elif node.op == "assemble":
            result = self._assembled(node)
        elif node.op in ("gather", "scatter"):
            result = self._by_rows(node)
        else:
            result = self._pointwise(node)
        return result.contiguous()

    def _pointwise(self, node: Node) -> Any:
        """Numbers stay Python's where PyTorch takes them so."""
        op, (first, *others) = (
            node.op,
            [self._operand(view) for view in node.inputs[node.op == "where" :]],
        )
        if op == "bounded":
            first = self.read(node.inputs[0])
            torch._assert_async(((first >= 0) & (first < others[0])).all(), "index out of range")
            return first
        has_tensor = any(isinstance(operand, Tensor) for operand in others)
        if not isinstance(first, Tensor):
            if has_tensor and op in _SWAPPED:
                return _SWAPPED[op](others[0], first)
            if not (has_tensor and op == "where"):
                first = self._like.new_full((1,) * (len(self._leading) + len(node.shape)), first)
        if op == "where":
            return torch.where(self._read(node.inputs[0]).bool(), first, *others)
        function = _FOR_NUMBERS[op] if op in _FOR_NUMBERS and not has_tensor else getattr(torch, op)
        return function(first, *others)

    def _operand(self, view: View) -> Any:
        return view.base.options if view.base.op == "number" else self.read(view)

    def _matrix(self, view: View, first: int) -> Tensor:
        """The `first` axes after the batch's make its rows. A transpose shares its copy."""
        groups = [list(range(1, 1 + first)), list(range(1 + first, len(view.shape)))]
        steps = [
            min(filter(None, (view.strides[a] for a in axes)), default=math.inf) for axes in groups
        ]
        if is_turned := steps[0] < steps[1]:
            view, first = view.permute([0, *groups[1], *groups[0]]), len(groups[1])
        known = self._matrices.setdefault(view.base, {})
        if (view, first) not in known:
            values, rows = self.read(view), math.prod(view.shape[1 : 1 + first])
            known[view, first] = values.reshape(*values.shape[: len(self._leading) + 1], rows, -1)
        return known[view, first].mT if is_turned else known[view, first]

    def _assembled(self, node: Node) -> Tensor:
        (places, fill, adds), axes = node.options, len(self._leading)
        parts = [self.read(view) for view in node.inputs]
        leading = [max(lengths) for lengths in zip(*(p.shape[:axes] for p in parts), strict=True)]
        result = self._like.new_empty((*leading, *node.shape))
        if fill is not None:
            result.fill_(fill)
        for place, part in zip(places, parts, strict=True):
            target = strided(result, axes, place)
            for index in _apart(place.shape, place.strides) if adds else ():
                target[(..., *index)].add_(part[(..., *index)])
            if not adds:
                target.copy_(part)
        return result

    def _by_rows(self, node: Node) -> Tensor:
        values, indices = (self.read(view) for view in node.inputs)
        values = values.expand(*self._leading, -1, -1)
        index = indices.long()[..., None].expand(*self._leading, -1, node.shape[1])
        if node.op == "gather":
            return values.gather(-2, index)
        return values.new_zeros(self._leading + node.shape).scatter_add_(-2, index, values)


def strided(values: Tensor, axes: int, view: View) -> Tensor:
    """`values` is contiguous behind its so many leading axes."""
    shape, strides = values.shape[:axes] + view.shape, values.stride()[:axes] + view.strides
    return values.as_strided(shape, strides, values.storage_offset() + view.offset)


@lru_cache(256)
def _apart(shape: Shape, strides: Shape) -> list[tuple[int | slice, ...]]:
    """Indices that cut overlapping windows into parts without overlap."""
    whole: list[int] = []
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        extent, fits = 1, True
        for stride, length in sorted(
            (strides[a], shape[a]) for a in (*whole, axis) if shape[a] > 1
        ):
            fits &= stride >= extent
            extent += stride * (length - 1)
        whole += [axis] * fits
    each = ([slice(None)] if axis in whole else range(n) for axis, n in enumerate(shape))
    return list(itertools.product(*each))
