"""ATen's operators in terms of the primitives, by name.

A rule gets the operator's arguments, with a `View` for each tensor. An operator without a rule is
taken apart by PyTorch's own decompositions, as all the usual backward operators are.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from fedsim.training.graphs import images
from fedsim.training.graphs.nodes import (
    NotCapturedError,
    Operand,
    assembled,
    bounded,
    constant,
    pointwise,
    product,
    reduced,
    reshaped,
    rows_added,
    rows_at,
)
from fedsim.training.graphs.views import Shape, View

Axes = int | Sequence[int] | None

_MOST_COMPARISONS = 2**24
_LARGEST_POWER = 8

add, sub, mul, div, where = (partial(pointwise, op) for op in ("add", "sub", "mul", "div", "where"))
equal = partial(pointwise, "eq")


def _divided(x: Operand, y: Operand, rounding_mode: None = None) -> View:
    if rounding_mode is not None:
        raise NotCapturedError("it divides with rounding")
    return div(x, y)


def _scaled(x: Operand, factor: float) -> Operand:
    return mul(x, factor) if isinstance(x, View) else x * factor


def _power(x: Operand, exponent: Operand) -> View:
    if isinstance(exponent, View) or not isinstance(x, View):
        return pointwise("pow", x, exponent)
    if -_LARGEST_POWER <= exponent < 0:
        return div(1, _power(x, -exponent))
    if exponent in range(1, _LARGEST_POWER + 1):
        return reduce(mul, [x] * int(exponent))
    return pointwise("sqrt", x) if exponent == 0.5 else pointwise("pow", x, exponent)


def _clamped(x: View, min: Operand | None = None, max: Operand | None = None) -> View:
    x = x if min is None else pointwise("maximum", x, min)
    return x if max is None else pointwise("minimum", x, max)


def truth(x: Operand) -> View:
    return pointwise("ne", x, 0)


def _axes(x: View, dim: Axes) -> list[int]:
    given = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return [axis % max(1, len(x.shape)) for axis in given]


# A reduction's rule may keep its axes, since the capture gives each result the operator's shape.
def _sum(x: View, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> View:
    return reduced("sum", x, _axes(x, dim))


def _amax(x: View, dim: Axes = None, keepdim: bool = False) -> View:
    return reduced("amax", x, _axes(x, dim))


def _amin(x: View, dim: Axes = None, keepdim: bool = False) -> View:
    return pointwise("neg", _amax(pointwise("neg", x), dim))


def _mean(x: View, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> View:
    total = _sum(x, dim)
    return div(total, x.size // total.size)


def _variance_and_mean(
    x: View,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> tuple[View, View]:
    mean = _mean(x, dim)
    freedom = x.size // mean.size - (unbiased if correction is None else correction)
    return div(_sum(_power(sub(x, mean), 2), dim), max(freedom, 0)), mean


def _extreme(
    of: Callable[..., View], x: View, dim: int | None = None, keepdim: bool = False
) -> Any:
    """Along an axis it comes with the first place that has it."""
    best = of(x, dim)
    if dim is None:
        return best
    return best, _amin(where(equal(x, best), _places(x.shape, dim), x.shape[dim] - 1), dim)


def _places(shape: Shape, axis: int) -> View:
    """0, 1, 2 and so on along this axis."""
    lengths = [n if other == axis % len(shape) else 1 for other, n in enumerate(shape)]
    return constant(torch.arange(shape[axis]).view(lengths))


def _safe_softmax(x: View, dim: int, dtype: object = None) -> View:
    """A row that is masked altogether gives zeros."""
    top = _amax(x, dim)
    powers = pointwise("exp", sub(x, where(equal(top, -math.inf), 0, top)))
    total = _sum(powers, dim)
    return mul(powers, where(equal(total, 0), 0, div(1, total)))


def _matrix_product(left: View, right: View) -> View:
    return product(left.expand((1, *left.shape)), right.expand((1, *right.shape)))


def _affine(bias: View, left: View, right: View, beta: float = 1, alpha: float = 1) -> View:
    return add(mul(_matrix_product(left, right), alpha), mul(bias, beta) if beta else 0)


def _joined(parts: Sequence[View], dim: int = 0) -> View:
    parts = [part for part in parts if part.size]
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    order, first, placed = parts[0].memory_order(), 0, []
    whole = View.whole(None, [shape[axis] for axis in order])
    for part in parts:
        placed.append((whole.unpermute(order).narrow(dim, first, part.shape[dim]), part))
        first += part.shape[dim]
    return assembled(whole.shape, placed).unpermute(order)


def _stacked(parts: Sequence[View], dim: int = 0) -> View:
    return _joined([part.expand((1, *part.shape)).moved(0, dim) for part in parts], dim)


def _in_zeros(part: View, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> View:
    first, order = slice(start, end, step).indices(shape[dim])[0], part.memory_order()
    whole = View.whole(None, [shape[axis] for axis in order])
    place = whole.unpermute(order).narrow(dim, first, part.shape[dim], step)
    return assembled(whole.shape, [(place, part)], fill=0).unpermute(order)


def _one_in_zeros(part: View, shape: Sequence[int], dim: int, index: int) -> View:
    part, index = part.expand((1, *part.shape)).moved(0, dim), index % shape[dim]
    return _in_zeros(part, shape, dim, index, index + 1, 1)


def _matches(shape: Shape, dim: int, index: View) -> View:
    """For each entry of `index`, with a last axis along `dim`: is that the place that it names?"""
    others_differ = any(a != b for a, b in zip(shape, index.shape, strict=True) if a != shape[dim])
    if others_differ or index.size * shape[dim] > _MOST_COMPARISONS:
        raise NotCapturedError("it gathers or scatters too many numbers, or only some of an axis")
    index = reshaped(bounded(index, shape[dim]), (*index.shape, 1))
    return equal(index, constant(torch.arange(shape[dim])))


def _along_last_axis(x: View, dim: int) -> View:
    """With an axis of length 1 left in the place of `dim`."""
    order = list(range(len(x.shape) + 1))
    order[dim % len(x.shape)], order[-1] = order[-1], order[dim % len(x.shape)]
    return reshaped(x, (*x.shape, 1)).permute(order)


def _gathered(x: View, dim: int, index: View, sparse_grad: bool = False) -> View:
    return _sum(where(_matches(x.shape, dim, index), _along_last_axis(x, dim), 0), -1)


def _spread(x: View, dim: int, index: View, values: Operand) -> View:
    """Zeros in the shape of `x`, to which the values are added at their indices."""
    values = reshaped(values, (*index.shape, 1)) if isinstance(values, View) else values
    total = _sum(where(_matches(x.shape, dim, index), values, 0), dim % len(x.shape))
    order = list(range(len(total.shape)))
    order[dim % len(x.shape)], order[-1] = order[-1], order[dim % len(x.shape)]
    return reshaped(total.permute(order), x.shape)


def _scattered(x: View, dim: int, index: View, values: Operand) -> View:
    if index.shape[dim] > 1:
        raise NotCapturedError("it scatters to places that may repeat")
    return where(_spread(x, dim, index, 1), _spread(x, dim, index, values), x)


def _selected(x: View, dim: int, index: View) -> View:
    table = x.moved(dim, 0)
    rows = rows_at(_as_rows(table, table.shape[0]), reshaped(index, (index.size,)))
    return reshaped(rows, (index.size, *table.shape[1:])).moved(0, dim)


def _added_at(x: View, dim: int, index: View, values: View, alpha: float = 1) -> View:
    shape, rows = x.moved(dim, 0).shape, _as_rows(values.moved(dim, 0), index.size)
    total = rows_added(shape[0], reshaped(index, (index.size,)), mul(rows, alpha))
    return add(x, reshaped(total, shape).moved(0, dim))


def _as_rows(x: View, count: int) -> View:
    return reshaped(x, (count, x.size // count))


def _one_index(x: View, indices: Sequence[View | None]) -> tuple[int, View]:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) > 1:
        raise NotCapturedError("it indexes several axes by tensors")
    axis, index = given[0]
    return axis, where(pointwise("lt", index, 0), add(index, x.shape[axis]), index)


def _indexed(x: View, indices: Sequence[View | None]) -> View:
    return _selected(x, *_one_index(x, indices))


def _put(x: View, indices: Sequence[View | None], values: View, accumulate: bool = False) -> View:
    if not accumulate:
        raise NotCapturedError("it assigns by a tensor of indices")
    axis, index = _one_index(x, indices)
    values = values.expand((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    flat = reshaped(values, (*x.shape[:axis], index.size, *x.shape[axis + 1 :]))
    return _added_at(x, axis, index, flat)


def _embedding_gradient(
    errors: View, ids: View, length: int, padding: int, by_frequency: bool
) -> View:
    if by_frequency:
        raise NotCapturedError("its embedding scales gradients by frequency")
    ids, rows = reshaped(ids, (ids.size,)), _as_rows(errors, ids.size)
    if padding >= 0:
        rows = where(equal(reshaped(ids, (ids.size, 1)), padding), 0, rows)
    return rows_added(length, ids, rows)


def _same(x: View, *_: object, **__: object) -> View:
    return x


_POINTWISE = ["neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"]
_POINTWISE += ["sin", "cos", "floor", "trunc", "maximum", "minimum", "eq", "ne", "lt", "le"]

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, name) for name in _POINTWISE},
    "add": lambda x, y, alpha=1: add(x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: sub(x, _scaled(y, alpha)),
    "rsub": lambda x, y, alpha=1: sub(y, mul(x, alpha)),
    "mul": mul,
    "div": _divided,
    "reciprocal": partial(div, 1),
    "rsqrt": lambda x: div(1, pointwise("sqrt", x)),
    "pow": _power,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "gt": lambda x, y: pointwise("lt", y, x),
    "ge": lambda x, y: pointwise("le", y, x),
    "isnan": lambda x: pointwise("ne", x, x),
    "logical_not": partial(equal, 0),
    "logical_and": lambda x, y: mul(truth(x), truth(y)),
    "logical_or": lambda x, y: truth(add(truth(x), truth(y))),
    **dict.fromkeys(("sign", "sgn"), lambda x: sub(pointwise("lt", 0, x), pointwise("lt", x, 0))),
    "relu": partial(_clamped, min=0),
    **dict.fromkeys(("clamp", "clamp_min"), _clamped),
    "clamp_max": lambda x, max: _clamped(x, None, max),
    **dict.fromkeys(("clone", "_to_copy", "convert_element_type", "conj_physical"), _same),
    "fill": lambda x, value: add(value, 0).expand(x.shape),
    "sum": _sum,
    "mean": _mean,
    "amax": _amax,
    "amin": _amin,
    "max": partial(_extreme, _amax),
    "min": partial(_extreme, _amin),
    "any": lambda x, *axes: _amax(truth(x), *axes),
    "all": lambda x, *axes: _amin(truth(x), *axes),
    "var_mean": _variance_and_mean,
    "var": lambda *arguments, **options: _variance_and_mean(*arguments, **options)[0],
    "_safe_softmax": _safe_softmax,
    "mm": _matrix_product,
    "bmm": product,
    "addmm": _affine,
    "cat": _joined,
    "stack": _stacked,
    "slice_backward": _in_zeros,
    "select_backward": _one_in_zeros,
    "constant_pad_nd": images.padded,
    "gather": _gathered,
    "scatter": _scattered,
    "scatter_add": lambda x, *where_and_what: add(x, _spread(x, *where_and_what)),
    "index_select": _selected,
    "index_add": _added_at,
    "index": _indexed,
    "index_put": _put,
    "embedding": lambda table, ids, *_: _selected(table, 0, ids),
    "embedding_dense_backward": _embedding_gradient,
    "convolution": images.convolution,
    "convolution_backward": images.convolution_gradients,
    "max_pool2d_with_indices": images.max_pool,
    "max_pool2d_with_indices_backward": images.max_pool_gradient,
    "adaptive_max_pool2d": images.adaptive_max_pool,
    "adaptive_max_pool2d_backward": images.adaptive_max_pool_gradient,
    **{name: partial(images.separable, getattr(torch.ops.aten, name)) for name in images.SEPARABLE},
}
