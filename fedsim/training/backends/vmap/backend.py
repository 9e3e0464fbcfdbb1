"""All clients in one call of the module, through `torch.vmap`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedsim.training.backends.stacked.backend import StackedBackend
from fedsim.training.batches import Batch
from fedsim.training.model import Model
from fedsim.training.probing.operations import PADDED_EMBEDDING


def batchable_attention() -> AbstractContextManager[object]:
    """vmap can batch attention only in its plain form."""
    return sdpa_kernel(SDPBackend.MATH)


def fixed_padding_rows(model: Model) -> AbstractContextManager[object]:
    return _FixedPaddingRows() if PADDED_EMBEDDING in model.traits.operations else nullcontext()


class VmapBackend(StackedBackend):
    def process_settings(self) -> AbstractContextManager[object]:
        return batchable_attention()

    def gradients_at_once(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Tensor]]:
        arguments = [batch.inputs, batch.targets, *[batch.shares] * batch.is_padded]
        self.model.set_mode(batch.training, batch.inputs.shape[1])
        leaves = [weight.detach().requires_grad_() for weight in weights]
        own_buffers = [buffer.clone() for buffer in buffers]

        def loss(place: Tensor | int, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
            with self.model.dropout(batch.keys, place):
                return self.client_loss(batch, place, *arguments)

        with torch.enable_grad(), fixed_padding_rows(self.model):
            if len(batch.counts) > 1:
                places = torch.arange(len(batch.counts), device=batch.inputs.device)
                losses, own_buffers = torch.vmap(loss)(places, leaves, own_buffers, *arguments)
            else:  # PyTorch's own kernels are faster
                alone = [leaf[0] for leaf in leaves], [buffer[0] for buffer in own_buffers]
                losses, own_buffers = loss(0, *alone, *(p[0] for p in arguments))
            gradients = list(torch.autograd.grad(losses.sum(), leaves, materialize_grads=True))
        for buffer, value in zip(buffers, own_buffers, strict=True):
            buffer.copy_(value.detach())
        return losses.detach().reshape(-1), gradients

    def client_loss(
        self,
        batch: Batch,
        place: Tensor | int,
        weights: list[Tensor],
        buffers: list[Tensor],
        *samples: Tensor,
    ) -> tuple[Tensor, list[Tensor]]:
        """The loss of the client at this `place` of the batch, and its buffers afterwards."""
        return self.model.loss(weights, buffers, *samples)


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
