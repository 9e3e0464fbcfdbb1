"""All clients in one call of the module, through `torch.vmap`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedsim.training.backends.stacked.backend import StackedBackend
from fedsim.training.batches import Batch
from fedsim.training.probing.operations import PADDED_EMBEDDING


class VmapBackend(StackedBackend):
    def process_settings(self) -> AbstractContextManager[object]:
        return sdpa_kernel(SDPBackend.MATH)  # vmap can batch attention only in its plain form

    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Tensor]]:
        arguments = [batch.inputs, batch.targets]
        if batch.is_padded:
            if not self.model.is_separable:
                return self._by_real_size(weights, buffers, batch)
            arguments.append(batch.shares)
        self.model.set_mode(batch.training, batch.inputs.shape[1])
        leaves = [weight.detach().requires_grad_() for weight in weights]
        own_buffers = [buffer.clone() for buffer in buffers]
        pads = PADDED_EMBEDDING in self.model.traits.operations

        def loss(row: Tensor | int, *tensors: Any) -> tuple[Tensor, list[Tensor]]:
            with self.model.dropout(batch.seeds, row):
                return self.model.loss(*tensors)

        with torch.enable_grad(), _FixedPaddingRows() if pads else nullcontext():
            if len(batch.counts) > 1:
                rows = torch.arange(len(batch.counts), device=batch.inputs.device)
                losses, own_buffers = torch.vmap(loss)(rows, leaves, own_buffers, *arguments)
            else:  # PyTorch's own kernels are faster
                alone = [leaf[0] for leaf in leaves], [buffer[0] for buffer in own_buffers]
                losses, own_buffers = loss(0, *alone, *(part[0] for part in arguments))
            gradients = list(torch.autograd.grad(losses.sum(), leaves, materialize_grads=True))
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


class _FixedPaddingRows(TorchFunctionMode):
    """vmap joins the clients' embeddings into one, in which only the first has a padding row."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.nn.functional.embedding or kwargs["padding_idx"] is None:
            return func(*args, **kwargs)
        ids, table = args
        vectors, is_padding = func(ids, table), ids == kwargs["padding_idx"] % len(table)
        return torch.where(is_padding[..., None], vectors.detach(), vectors)
