"""From a graph's nodes to the steps of a schedule.

A product that is only added to something is never stored, and neither is a gradient: their terms
go straight to where they are added, which under plain SGD is the weights themselves.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from fedsim.training.backends.compiled.kernels import memory
from fedsim.training.backends.compiled.loops import Statement
from fedsim.training.backends.compiled.products import Product, multiply
from fedsim.training.backends.compiled.schedule import Schedule
from fedsim.training.graphs.capture import Graph
from fedsim.training.graphs.nodes import REDUCTIONS, Node, is_state, is_whole
from fedsim.training.graphs.terms import in_own_axes, leaves_no_overlap, terms_of
from fedsim.training.graphs.views import View


class Lowering:
    def __init__(
        self, graph: Graph, schedule: Schedule, given: dict[str, View], into: dict[str, View]
    ) -> None:
        """`given` has the inputs that are not the model's tensors. Gradients are added `into`."""
        self._graph, self._schedule, self._given = graph, schedule, given
        self._stored: dict[Node, View] = {}
        self._readers = Counter(v for n in graph.nodes if n.op == "product" for v in n.inputs)
        self._unstored: set[Node] = set()
        self._terms = [
            term
            for name, gradient in graph.gradients.items()
            for term in terms_of(gradient, into[name], graph.uses, self._unstored)
        ]
        self._inner_products: dict[Node, View] = {}
        for node in graph.nodes:
            if node not in self._unstored and (inner := self._product_in(node)):
                self._inner_products[node] = inner
                self._unstored.add(inner.base)

    def compute(self) -> None:
        for node in self._graph.nodes:
            if node not in self._unstored and node.op not in ("number", "mask"):
                self._stored[node] = self._lowered(node)

    def in_memory(self, view: View) -> View:
        if view.base.op == "number":
            return self._schedule.space.constant(np.array(view.base.options)).expand(view.shape)
        return self._schedule.copy_of(view) if view.base.op == "mask" else self._argument(view)

    def lasting(self, view: View) -> View:
        """In memory that outlasts a change of the weights and buffers."""
        found = self.in_memory(view)
        return self._schedule.copy_of(found) if is_state(view) else found

    def gradient_steps(self, scale: View | None) -> list[Callable[[], None]]:
        """Each adds some terms, times `scale`. Products of one shape and place become one."""
        steps: list[Callable[[], None]] = []
        alike: dict[object, list[Product]] = defaultdict(list)
        for term in self._terms:
            node = term.source
            if isinstance(node, View):
                steps.append(partial(self._add, term.place, self.lasting(node), scale))
            elif node.op == "scatter":
                rows, indices = map(self.lasting, node.inputs)
                steps.append(partial(self._add_rows, term.place, rows, indices, scale))
            else:
                one = self._product(node, term.place, self.lasting)._replace(
                    addend=term.place, scale=scale
                )
                alike[term.place, one.lefts[0][1:3], one.rights[0][1:3]].append(one)
        for products in alike.values():
            lefts, rights = zip(*((p.lefts[0], p.rights[0]) for p in products), strict=True)
            joined = products[0]._replace(lefts=lefts, rights=rights)
            steps.append(partial(multiply, self._schedule, joined))
        self._schedule.settle_all()
        return steps

    def _argument(self, view: View) -> View:
        """For a statement, which also takes numbers and masks."""
        node = view.base
        if node.op in ("number", "mask"):
            return view
        stored = self._stored[node]
        if not stored.is_contiguous:
            if found := view.translated(View.whole(None, node.shape), stored):
                return found
            stored = self._schedule.copy_of(stored)
        return View(stored.base, view.shape, view.strides, view.offset + stored.offset)

    def _product_in(self, node: Node) -> View | None:
        """One that this node only adds to something else."""
        adds = node.op == "add" or (node.op == "assemble" and node.options.adds)
        for side, view in enumerate(node.inputs if adds else ()):
            if view.base.op == "product" and self._graph.uses[view.base] == 1 and is_whole(view):
                if node.op == "add":
                    places = [View.whole(None, node.shape), node.inputs[1 - side]]
                else:
                    places = [node.options.places[side]]
                if all(in_own_axes(view, place) for place in places):
                    return view
        return None

    def _lowered(self, node: Node) -> View:
        schedule, space = self._schedule, self._schedule.space
        if node.op == "input":
            known = space.weights | space.buffers if node.options.is_state else self._given
            return known[node.options.name]
        if node.op == "constant":
            return space.constant(node.options)
        target = schedule.new(node.shape)
        if node.op == "assemble":
            self._assemble(node, target)
        elif node.op == "product":
            multiply(schedule, self._product(node, target, self.in_memory))
        elif inner := self._inner_products.get(node):
            addend = self.in_memory(node.inputs[1 - node.inputs.index(inner)])
            self._add_product(inner, target, addend)
        elif node.op == "gather":
            self._gather_rows(target, *map(self.in_memory, node.inputs))
        elif node.op == "scatter":
            schedule.fill(target, 0)
            rows, indices = map(self.in_memory, node.inputs)
            self._add_rows(target, rows, indices, None)
        elif node.op in REDUCTIONS:
            (values,) = map(self._argument, node.inputs)
            schedule.assign(
                Statement(target._replace(shape=values.shape), "copy", (values,), node.op)
            )
        else:
            statement = Statement(target, node.op, tuple(map(self._argument, node.inputs)))
            schedule.assign(statement, waits=self._graph.uses[node] == 1)
        return target

    def _assemble(self, node: Node, target: View) -> None:
        (places, fill, adds), inner = node.options, self._inner_products.get(node)
        parts = [None if view is inner else self._argument(view) for view in node.inputs]
        if fill is not None:
            self._schedule.fill(View.whole(target.base, (target.size,)), fill, parts[0])
        is_apart = fill is None and leaves_no_overlap(node)
        for place, part in zip(places, parts, strict=True):
            place = place._replace(base=target.base)
            if part is not None:
                statement = Statement(place, "copy", (part,), "add" if adds else "set")
                self._schedule.assign(statement, is_apart=is_apart)
            elif inner is not None:
                self._add_product(inner, place, place)

    def _product(self, node: Node, target: View, read: Callable[[View], View]) -> Product:
        left, right = node.inputs
        reuses = self._readers[left] or 1, self._readers[right] or 1
        rows, terms = node.options
        return Product(target, (read(left),), (read(right),), rows, terms, reuses=reuses)

    def _add_product(self, view: View, target: View, addend: View) -> None:
        place = in_own_axes(view, target)
        assert place is not None
        before = in_own_axes(view, addend)
        if before is None:  # a parameter lies otherwise than in PyTorch
            before = in_own_axes(view, self._schedule.copy_of(addend))
        product = self._product(view.base, place, self.in_memory)
        multiply(self._schedule, product._replace(addend=before))

    def _add(self, place: View, values: View, scale: View | None) -> None:
        self._schedule.copy(place, self._scaled(values, scale), "add")

    def _scaled(self, values: View, scale: View | None) -> View:
        if scale is None:
            return values
        scaled = self._schedule.new(values.shape)
        self._schedule.assign(
            Statement(scaled, "mul", (values, scale.expand(values.shape))), waits=True
        )
        return scaled

    def _gather_rows(self, target: View, table: View, indices: View) -> None:
        if table.shape[1] > 1 and table.strides[1] != 1:
            table = self._schedule.copy_of(table)
        indices = self._schedule.contiguous(indices)
        call = memory.gather_rows(target, table, table.strides[0], indices, *target.shape)
        self._schedule.call(call, [target])

    def _add_rows(self, table: View, rows: View, indices: View, scale: View | None) -> None:
        rows, indices = map(self._schedule.contiguous, (self._scaled(rows, scale), indices))
        call = memory.add_rows(rows, table, table.strides[0], indices, *rows.shape)
        self._schedule.call(call, [table])
