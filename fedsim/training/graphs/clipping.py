"""DP-SGD's clipping, as a rewrite of the graph of one sample.

A gradient that is a product or a scatter stays one, so it need never be written out: its norm
comes from its factors, and one of those is scaled.
"""

import math
from functools import reduce

from fedsim.training.graphs.capture import Graph
from fedsim.training.graphs.nodes import Node, is_whole, pointwise, product, reduced, reshaped
from fedsim.training.graphs.rules import add, div, equal, mul, where
from fedsim.training.graphs.views import View
from fedsim.training.settings import CLIP_EPSILON


def clipped(graph: Graph, clip_norm: float) -> Graph:
    """A gradient that is not finite becomes zero."""
    factored = {name for name, view in graph.gradients.items() if _is_factored(view, graph)}
    squares = [
        _squared_norm(view.base) if name in factored else _sum(mul(view, view))
        for name, view in graph.gradients.items()
    ]
    norm = pointwise("sqrt", pointwise("abs", reduce(add, squares)))
    is_finite = pointwise("lt", norm, math.inf)
    factor = pointwise("minimum", div(clip_norm, add(norm, CLIP_EPSILON)), 1)

    def scaled(values: View, by: View | float = factor) -> View:
        return where(is_finite, mul(values, by), 0)

    gradients = {}
    for name, view in graph.gradients.items():
        if name in factored:
            node, (first, second) = view.base, view.base.inputs
            inputs = scaled(first), scaled(second, 1) if node.op == "product" else second
            gradients[name] = view._replace(base=Node(node.op, node.shape, inputs, node.options))
        else:
            gradients[name] = scaled(view)
    return Graph(graph.result, gradients, graph.buffers)


def _is_factored(gradient: View, graph: Graph) -> bool:
    node = gradient.base
    if graph.uses[node] > 1 or not is_whole(gradient):
        return False
    if node.op == "product":  # of one column and one row
        return bool(node.inputs[0].size * node.inputs[1].size == gradient.size)
    return bool(node.op == "scatter")


def _squared_norm(node: Node) -> View:
    first, second = node.inputs
    if node.op == "product":
        return mul(_sum(mul(first, first)), _sum(mul(second, second)))
    rows = first.expand((1, *first.shape))
    meet = equal(reshaped(second, (second.size, 1)), second)
    return _sum(where(meet, product(rows, rows.moved(1, 2)), 0))


def _sum(values: View) -> View:
    return reshaped(reduced("sum", values, range(len(values.shape))), ())
