"""Plain SGD on a wide first layer, without touching its weights at every step.

Each step adds -lr e' x to the layer's matrix, for the batch's inputs x and errors e. So after
some steps the matrix is W + E' X, and its outputs for a new batch are x W' + (x X') E: one product
with W for all the steps together, and small ones through the samples' Gram matrix.
"""

import torch
from torch import Tensor

from fedsim.training.backends.fused.layers import times_transposed
from fedsim.training.backends.stacked.stack import Stack, per_client


class Deferral:
    """For a window's steps. With the objective's terms, the matrix is scale W + shift O + E' X."""

    def __init__(self, stack: Stack, inputs: Tensor, width: int, lr: float) -> None:
        self.inputs, self._lr = inputs.flatten(2), lr
        self._matrix = stack.weights[0]
        self._outputs = times_transposed(self.inputs, self._matrix)
        self.errors = torch.zeros_like(self._outputs)
        """E: each sample's error times -lr, shrunk since by the curvature."""
        self._done, self._width = 0, width
        # The first batch has none before it, and the last none after it.
        before_last = (inputs.shape[1] - 1) // width * width
        self._gram = torch.bmm(self.inputs[:, width:], self.inputs[:, :before_last].mT)
        self._offset = stack.offset[0] if stack.offset else None
        self._decay = (
            None if stack.curvature is None else per_client(1 - lr * stack.curvature, self.errors)
        )
        if self._decay is not None:
            self._scale = torch.ones_like(self._decay)
        if self._offset is not None:
            self._pulled = times_transposed(self.inputs, self._offset)
            self._shift = self.errors.new_zeros(len(stack), 1, 1)

    def outputs(self, clients: int, width: int) -> Tensor:
        """The layer's outputs for the next batch of the first so many clients."""
        done, rows = self._done, slice(self._done, self._done + width)
        outputs = self._outputs[:clients, rows]
        if not done:
            return outputs.contiguous()
        if self._decay is not None:
            outputs = outputs * self._scale[:clients]
        if self._offset is not None:
            outputs = outputs.addcmul(self._pulled[:clients, rows], self._shift[:clients])
        gram = self._gram[:clients, done - self._width : done - self._width + width, :done]
        return torch.baddbmm(outputs, gram, self.errors[:clients, :done])

    def step(self, error: Tensor) -> None:
        clients, width, _ = error.shape
        if self._decay is not None:
            self._scale[:clients] *= self._decay[:clients]
            self.errors[:clients, : self._done] *= self._decay[:clients]
        if self._offset is not None:
            decay = 1 if self._decay is None else self._decay[:clients]
            self._shift[:clients] = decay * self._shift[:clients] - self._lr
        torch.mul(error, -self._lr, out=self.errors[:clients, self._done : self._done + width])
        self._done += width

    def apply(self) -> None:
        """Take the steps on the stack's matrix itself."""
        matrix = self._matrix
        if self._decay is not None:
            matrix.mul_(self._scale)
        if self._offset is not None:
            matrix.addcmul_(self._offset, self._shift)
        matrix.baddbmm_(self.errors.mT, self.inputs)
