"""A captured step for a stack of clients."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedsim.training.backends.fused.evaluation import Evaluation
from fedsim.training.backends.stacked.backend import StackedBackend
from fedsim.training.backends.stacked.gradients import Gradient, Product
from fedsim.training.batches import Batch
from fedsim.training.graphs.capture import Graph
from fedsim.training.graphs.nodes import Node, is_state, is_whole
from fedsim.training.graphs.steps import CapturedSteps
from fedsim.training.graphs.views import View
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings

# A short batch is padded to a width with so many significant bits, so that few need a graph.
_BITS_OF_A_WIDTH = 3


class FusedBackend(StackedBackend):
    def __init__(self, model: Model, settings: ClientSettings, steps: CapturedSteps) -> None:
        super().__init__(model, settings)
        self._steps, self._trained = steps, frozenset(model.layout.parameters.names)

    @property
    def example_bytes(self) -> int:
        return example_bytes(self._steps)

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        for training in (True, False)[: 1 + (problem.tolerance is not None)]:
            self._steps.refresh(training)
        return super().descend(run, problem)

    def gradient(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        self._steps.refresh(False)
        return super().gradient(run, problem)

    def can_pad(self, batch: Batch) -> bool:
        sizes = [*np.unique(batch.counts), self._width(batch)]
        return self.model.task.per_example and self._steps.may_cut(batch.training, sizes)

    def gradients_at_once(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Gradient]]:
        layout, graph = self.model.layout, self._graph(batch)
        batch = _widened(batch, self._width(batch)) if self.can_pad(batch) else batch
        products = {
            name: node
            for name, node in lone_products(graph).items()
            if sorted(node.shape[1:]) == sorted(graph.gradients[name].shape)
            and len(node.shape) == 3
        }
        values = evaluated(graph, self.model, [*weights, *buffers], batch, set(products.values()))
        gradients: list[Gradient] = []
        for name, weight in zip(layout.parameters.names, weights, strict=True):
            if name in products:
                left, right = (
                    side[:, 0].expand(len(weight), -1, -1)
                    for side in values.operands(products[name])
                )
                is_turned = _is_turned(graph.gradients[name])
                gradients.append(Product(right.mT, left.mT) if is_turned else Product(left, right))
            elif name in graph.gradients:
                found, view = values.read(graph.gradients[name]), graph.gradients[name]
                gradients.append((found.clone() if is_state(view) else found).expand_as(weight))
            else:
                gradients.append(torch.zeros_like(weight))
        renewed = {name: values.read(view).clone() for name, view in graph.buffers.items()}
        for name, buffer in zip(layout.buffer_names, buffers, strict=True):
            if name in renewed:
                buffer.copy_(renewed[name])
        return values.read(graph.result).clone().expand(len(batch.counts)), gradients

    def replayable(self, batch: Batch) -> Graph | None:
        return None if self.groups(batch) else self._graph(batch)

    def _graph(self, batch: Batch) -> Graph:
        is_padded = self.can_pad(batch)
        width = self._width(batch) if is_padded else batch.inputs.shape[1]
        return self._steps.gradient(width, batch.training, self._trained, is_padded)

    def _width(self, batch: Batch) -> int:
        width, usual = batch.inputs.shape[1], self.settings.batch_size
        step = 2 ** max(0, width.bit_length() - _BITS_OF_A_WIDTH)
        rounded = math.ceil(width / step) * step
        return min(rounded, usual) if usual != "full" and width <= usual else rounded


def evaluated(
    graph: Graph, model: Model, state: list[Tensor], batch: Batch, left_out: set[Node]
) -> Evaluation:
    """`state` has the parameters and buffers."""
    names = model.layout.parameters.names + model.layout.buffer_names
    given = {(name, True): values for name, values in zip(names, state, strict=True)}
    given |= {(name, False): getattr(batch, name) for name in ("inputs", "targets", "shares")}
    given["weight", False] = batch.shares.new_ones([1] * (batch.shares.dim() - 1))
    return Evaluation(graph, given, batch.keys, left_out)


def lone_products(graph: Graph) -> dict[str, Node]:
    """The gradients that are one product of two matrices, neither of which is a weight."""
    return {
        name: node
        for name, view in graph.gradients.items()
        if (node := view.base).op == "product" and node.shape[0] == 1
        if graph.uses[node] == 1 and is_whole(view) and not any(map(is_state, node.inputs))
    }


def example_bytes(steps: CapturedSteps) -> int:
    """With the unfolded patches of convolutions, and their errors."""
    traits, itemsize = steps.model.traits, steps.model.layout.dtype.itemsize
    return traits.bytes_per_example + 2 * traits.patch_values * itemsize


def _is_turned(gradient: View) -> bool:
    return gradient.shape != gradient.base.shape[1:] or not gradient.is_contiguous


def _widened(batch: Batch, width: int) -> Batch:
    """With the last example repeated, and without a share."""
    if not (more := width - batch.inputs.shape[1]):
        return batch
    inputs, targets = (
        torch.cat([values, values[:, -1:].expand(-1, more, *values.shape[2:])], dim=1)
        for values in (batch.inputs, batch.targets)
    )
    shares = functional.pad(batch.shares, (0, more))
    return replace(batch, inputs=inputs, targets=targets, shares=shares)
