"""All clients in one call of the module, through `torch.vmap`."""

from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedsim.training.backends.base import Backend, differentiate
from fedsim.training.backends.loop import LoopBackend
from fedsim.training.batches import Batch


class VmapBackend(Backend):
    def settings(self) -> AbstractContextManager[object]:
        return sdpa_kernel(SDPBackend.MATH)  # vmap can batch attention only in its plain form

    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Tensor]]:
        if len(batch.counts) == 1:
            return LoopBackend(self.model).gradients(weights, buffers, batch)
        arguments = [batch.inputs, batch.targets]
        if batch.is_padded:
            if self.model.traits.mixes_examples or not self.model.task.per_example:
                return self._by_real_size(weights, buffers, batch)
            arguments.append(batch.shares)
        self.model.set_mode(batch.training, batch.inputs.shape[1])
        leaves = [weight.detach().requires_grad_() for weight in weights]
        own_buffers = [buffer.clone() for buffer in buffers]
        with torch.enable_grad():
            losses, own_buffers = torch.vmap(self.model.loss)(leaves, own_buffers, *arguments)
            gradients = differentiate(losses.sum(), leaves)
        for buffer, value in zip(buffers, own_buffers, strict=True):
            buffer.copy_(value.detach())
        return losses.detach().reshape(-1), gradients

    def _by_real_size(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Tensor]]:
        """No mask can hide padding from BatchNorm or a batch-mean loss, so leave it out."""
        losses = weights[0].new_empty(len(batch.counts))
        gradients = [torch.empty_like(weight) for weight in weights]
        for count in np.unique(batch.counts):
            rows = np.flatnonzero(batch.counts == count)
            group = Batch(
                batch.inputs[rows, :count],
                batch.targets[rows, :count],
                batch.counts[rows],
                batch.shares[rows, :count],
                batch.seeds[rows],
                batch.training,
            )
            own_buffers = [buffer[rows] for buffer in buffers]
            loss, parts = self.gradients([weight[rows] for weight in weights], own_buffers, group)
            for whole, part in zip(
                [losses, *gradients, *buffers], [loss, *parts, *own_buffers], strict=True
            ):
                whole[rows] = part.to(whole.dtype)
        return losses, gradients
