"""Plain SGD on a wide first layer for clients with few samples, in the span of those samples.

With the client's samples X, and R the gradient of the objective's own terms at the start W, the
matrix is always W + t R + E' X. So a client trains the number t and the small matrix E, and its
layer's outputs are X W' + t X R' + (X X') E. All epochs share those three products.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.data.samples import ClientData, Samples
from fedsim.training.backends.fused.layers import times_transposed
from fedsim.training.backends.stacked.gradients import Gradient, Rows
from fedsim.training.backends.stacked.stack import Stack, norms, per_client
from fedsim.training.batches import Batch, Batcher

BeyondMatrix = Callable[[Tensor, Sequence[Tensor], Batch], tuple[Tensor, Tensor, list[Gradient]]]
"""From the first layer's outputs: the losses, that layer's error, and the other gradients."""


class SampleSpace:
    """Gradients for `stack` on the batches of `batcher`, which name rows of the three products."""

    def __init__(
        self, beyond_matrix: BeyondMatrix, batcher: Batcher, clients: Integers, stack: Stack
    ) -> None:
        self._beyond_matrix = beyond_matrix
        samples, sizes = batcher.whole(clients)
        self._inputs, self._start = samples.inputs.flatten(2), stack.weights[0]
        self._outputs = times_transposed(self._inputs, self._start)
        self._gram = torch.bmm(self._inputs, self._inputs.mT)
        self._drift = _drift(stack)
        self._drifted = None if self._drift is None else torch.bmm(self._inputs, self._drift.mT)
        self._drift_norms: Tensor | None = None
        places = _places(clients, sizes, samples.targets)
        self.batcher = Batcher(places, self._start.dtype, self._start.device)
        zero = self._start.new_zeros(len(stack), 1, 1)
        rest = stack.weights[1:]
        # In these coordinates the terms' gradient is curvature * (t, E) + (1, 0).
        offset = [zero + 1, zero, *(stack.offset[1:] or [per_client(zero, w) for w in rest])]
        weights = [zero.clone(), torch.zeros_like(self._outputs), *rest]
        self.stack = replace(stack, weights=weights, offset=offset)

    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, Sequence[Gradient]]:
        amount, errors, *rest = weights
        outputs = _rows(self._outputs, batch.inputs).baddbmm_(
            _rows(self._gram, batch.inputs), errors
        )
        if self._drifted is not None:
            outputs.addcmul_(_rows(self._drifted, batch.inputs), amount)
        losses, error, gradients = self._beyond_matrix(outputs, rest, batch)
        samples = errors.shape[1]
        own = Rows(batch.inputs % samples, error, samples)
        return losses, [torch.zeros_like(amount), own, *gradients]

    def norms(self, rows: Integers, gradients: Sequence[Tensor]) -> Tensor:
        """|t R + E' X|^2 = t^2 |R|^2 + 2 t <E, X R'> + <E, X X' E>."""
        amount, errors, *rest = gradients
        index = torch.from_numpy(rows).to(errors.device)
        gram = self._gram.index_select(0, index)
        images, own = torch.bmm(gram, errors), errors.new_zeros(())
        if self._drift is not None and self._drifted is not None:
            if self._drift_norms is None:
                self._drift_norms = norms([self._drift])
            own = (amount.flatten() * self._drift_norms[index]).square()
            images.addcmul_(self._drifted.index_select(0, index), amount, value=2)
        square = images.mul_(errors).sum(dim=(1, 2)) + own
        lengths = torch.linalg.vector_norm(errors, dim=2).square_()
        scale = lengths.mul_(gram.diagonal(dim1=1, dim2=2)).sum(dim=1) + own
        if (square < torch.finfo(square.dtype).eps ** 0.5 * scale).any():
            # Near a solution the terms cancel, and their squares have lost too many digits.
            return norms([self._change(rows, amount, errors), *rest])
        return norms([square.sqrt(), *rest])

    def write(self, trained: list[Tensor], weights: list[Tensor]) -> None:
        """Fill the model's own `weights` from all clients' trained ones."""
        amount, errors, *rest = trained
        torch.add(self._change(slice(None), amount, errors), self._start, out=weights[0])
        for weight, value in zip(weights[1:], rest, strict=True):
            weight.copy_(value)

    def _change(self, rows: slice | Integers, amount: Tensor, errors: Tensor) -> Tensor:
        change = torch.bmm(errors.mT, self._inputs[rows])
        return change if self._drift is None else change.addcmul_(self._drift[rows], amount)


def _drift(stack: Stack) -> Tensor | None:
    start, offset = stack.weights[0], stack.offset[0] if stack.offset else None
    if stack.curvature is None:
        return offset
    curvature = per_client(stack.curvature, start)
    return curvature * start if offset is None else torch.addcmul(offset, curvature, start)


def _places(clients: Integers, sizes: Integers, targets: Tensor) -> ClientData:
    """Data whose inputs are the samples' places in a table `[clients x most samples]`."""
    order, width = np.argsort(clients), targets.shape[1]
    places = np.arange(len(clients) * width).reshape(-1, width)
    samples = Samples(torch.arange(places.size, device=targets.device), targets.flatten(0, 1))
    offsets = np.concatenate([[0], sizes[order].cumsum()])
    real = places[order][np.arange(width) < sizes[order, None]]
    return ClientData(samples, clients[order], offsets, real)


def _rows(table: Tensor, places: Tensor) -> Tensor:
    return table.flatten(0, 1).index_select(0, places.flatten()).view(*places.shape, -1)
