"""A gradient as a sum of terms, each for a part of the parameter.

A weight that is used many times has a product for each use, and an embedding a few rows. Whoever
adds these up where they are wanted never writes the gradient out.
"""

import math
from collections import Counter
from typing import NamedTuple

from fedsim.training.graphs.nodes import Contraction, Node, is_whole, number
from fedsim.training.graphs.views import View


class Term(NamedTuple):
    place: View
    source: View | Node
    """Values, or a product or scatter that has yet to be computed. It has the place's shape."""


def in_own_axes(view: View, place: View) -> View | None:
    """If the whole of a node goes to `place` as `view`, where it goes in its own shape."""
    return View.whole(None, view.base.shape).translated(view, place)


def leaves_no_overlap(assembly: Node) -> bool:
    if assembly.options.fill is None:
        return sum(view.size for view in assembly.inputs) == math.prod(assembly.shape)
    return len(assembly.inputs) == 1 and not assembly.options.adds


def terms_of(gradient: View, into: View, uses: Counter[Node], dissolved: set[Node]) -> list[Term]:
    """The nodes that nobody needs any more are added to `dissolved`."""
    terms, waiting = [], [Term(into, gradient)]
    while waiting:
        place, view = term = waiting.pop()
        own = in_own_axes(view, place) if isinstance(view, View) and is_whole(view) else None
        if (
            isinstance(view, View)
            and own
            and uses[view.base] == 1
            and (parts := _parts(view.base, own, uses))
        ):
            dissolved.add(view.base)
            waiting += parts
        else:
            terms.append(term)
    return terms[::-1]


def _parts(node: Node, place: View, uses: Counter[Node]) -> list[Term]:
    if node.op == "add":
        return [Term(place, view) for view in node.inputs]
    if node.op == "product" or (node.op == "scatter" and place.strides[1] <= 1):
        return [Term(place, node)]
    if node.op == "sum" and uses[node.inputs[0].base] > 1:
        return _as_product(node, place)
    if node.op == "assemble" and not node.options.fill and leaves_no_overlap(node):
        whole = View.whole(None, node.shape)
        places = [part.translated(whole, place) for part in node.options.places]
        parts = [Term(p, view) for p, view in zip(places, node.inputs, strict=True) if p]
        return parts if len(parts) == len(places) else []
    return []


def _as_product(total: Node, place: View) -> list[Term]:
    """A bias's gradient is a row of ones times the errors, which are stored in any case."""
    (values,) = total.inputs
    summed = [axis for axis, n in enumerate(total.shape) if n == 1]
    kept = [axis for axis, n in enumerate(total.shape) if n > 1]
    if not kept or values.strides[kept[-1]] != 1:
        return []
    right = values.permute(summed + kept).expand((1, *values.permute(summed + kept).shape))
    ones = number(1).expand((1, 1, *right.shape[1 : 1 + len(summed)]))
    shape = 1, 1, *right.shape[1 + len(summed) :]
    product = Node("product", shape, (ones, right), Contraction(1, len(summed)))
    return [Term(place.permute(kept).expand(shape), product)]
