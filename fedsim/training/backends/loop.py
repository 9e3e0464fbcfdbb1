"""One client after another, with ordinary autograd: takes any module, and checks the others."""

import torch
from torch import Tensor

from fedsim.randomness import hashed, seed_global_generators
from fedsim.training.backends.base import Backend, differentiate
from fedsim.training.batches import Batch
from fedsim.training.model import Model


class LoopBackend(Backend):
    def __init__(self, model: Model, channels_last: bool = False) -> None:
        super().__init__(model)
        self._channels_last = channels_last

    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Tensor]]:
        results = [self._one(weights, buffers, batch, row) for row in range(len(batch.counts))]
        losses, *gradients = (
            torch.stack(values) if len(values) > 1 else values[0][None]
            for values in zip(*results, strict=True)
        )
        return losses, gradients

    def _one(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch, row: int
    ) -> list[Tensor]:
        count = int(batch.counts[row])
        self.model.set_mode(batch.training, count)
        seed_global_generators(int(hashed(0, "module", batch.seeds[row])[0]), self.model.device)
        leaves = [weight[row].detach().requires_grad_() for weight in weights]
        if self._channels_last:
            leaves = [_with_channels_last(leaf) if leaf.dim() == 4 else leaf for leaf in leaves]
        own_buffers = [buffer[row].clone() for buffer in buffers]
        with torch.enable_grad():
            loss, own_buffers = self.model.loss(
                leaves, own_buffers, batch.inputs[row, :count], batch.targets[row, :count]
            )
            gradients = differentiate(loss, leaves)
        for buffer, value in zip(buffers, own_buffers, strict=True):
            buffer[row] = value.detach()
        return [loss.detach().reshape(()), *gradients]


def _with_channels_last(filters: Tensor) -> Tensor:
    """A convolution's output takes its filters' layout, and so does all that follows it."""
    laid_out = torch.empty_like(filters, memory_format=torch.channels_last)
    return laid_out.copy_(filters.detach()).requires_grad_()
