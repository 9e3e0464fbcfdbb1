"""A sample's several inputs as one row of reals, so that a graph has one tensor of inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fedsim.data.samples import Collated
from fedsim.training.graphs.nodes import NotCapturedError
from fedsim.training.graphs.tracer import is_exact


@dataclass(frozen=True)
class Rows:
    example: Any
    """A batch's inputs. If they are one tensor, nothing is changed."""
    dtype: torch.dtype

    def joined(self, batch: Collated) -> Collated:
        if isinstance(self.example, Tensor):
            return batch
        parts = tree_leaves(batch.inputs)
        if not all(isinstance(part, Tensor) and part.dim() and is_exact(part) for part in parts):
            raise NotCapturedError(
                "an input is no tensor, or has integers beyond 16 million. Set "
                'runtime.backend = "loop"'
            )
        rows = [part.reshape(len(batch.targets), -1).to(self.dtype) for part in parts]
        return Collated(torch.cat(rows, dim=1), batch.targets)

    def split(self, rows: Tensor) -> Any:
        if isinstance(self.example, Tensor):
            return rows
        likes, structure = tree_flatten(self.example)
        parts = rows.split([like[0].numel() for like in likes], dim=1)
        inputs = [
            part.to(like.dtype).contiguous().view(len(rows), *like.shape[1:])
            for part, like in zip(parts, likes, strict=True)
        ]
        return tree_unflatten(inputs, structure)
