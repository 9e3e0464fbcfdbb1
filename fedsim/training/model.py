"""A module and its task, as a function of flat parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedsim.data.samples import Samples
from fedsim.tasks import Task, added
from fedsim.training.layout import Buffers, Layout, copy_sharing_frozen
from fedsim.training.traits import Traits

_EVALUATION_BYTES = 16 * 2**20


class _Objective(nn.Module):
    """Puts the task inside `functional_call`, where a regulariser sees a client's own weights."""

    def __init__(self, module: nn.Module, task: Task) -> None:
        super().__init__()
        self.module = module
        self.task = task

    def forward(self, inputs: Tensor, targets: Tensor, shares: Tensor | None) -> Tensor:
        return self.task.objective(self.module, inputs, targets, shares)


class Model:
    def __init__(self, module: nn.Module, task: Task, traits: Traits, dtype: torch.dtype) -> None:
        self.module = module
        self.task = task
        self.traits = traits
        self.layout = Layout(module, dtype, traits.constants)
        self.device = torch.device("cpu")
        self._objective = _Objective(module, task)
        self._keys = [
            f"module.{n}" for n in self.layout.parameters.names + self.layout.buffer_names
        ]
        self._mode: tuple[bool, bool] | None = None

    def copy_to(self, device: torch.device) -> "Model":
        model = Model(
            copy_sharing_frozen(self.module).to(device), self.task, self.traits, self.layout.dtype
        )
        model.device = device
        return model

    def set_mode(self, training: bool, batch_size: int) -> None:
        """A batch of one has no variance, so pointwise BatchNorm uses its running statistics."""
        mode = (training, batch_size == 1)
        if mode != self._mode:
            self.module.train(training)
            if batch_size == 1:
                for name in self.traits.pointwise_norms:
                    self.module.get_submodule(name).eval()
            self._mode = mode

    def loss(
        self,
        weights: Sequence[Tensor],
        buffers: Sequence[Tensor],
        inputs: Tensor,
        targets: Tensor,
        shares: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """One client's loss on a batch, and its buffers afterwards."""
        state = dict(zip(self._keys, [*weights, *buffers], strict=True))
        loss = torch.func.functional_call(self._objective, state, (inputs, targets, shares))
        # A module may replace a buffer instead of changing it in place.
        return loss, [state[key] for key in self._keys[len(weights) :]]

    @torch.no_grad()
    def score(self, parameters: Tensor, buffers: Buffers, samples: Samples) -> dict[str, float]:
        """The loss and the task's metrics, each summed over `samples`, and their `count`."""
        self.layout.write(self.module, parameters, buffers)
        batch_size = max(64, _EVALUATION_BYTES // self.traits.bytes_per_example)
        self.set_mode(False, batch_size)
        starts = range(0, len(samples), batch_size)
        batches = (samples[start : start + batch_size].to(self.device) for start in starts)
        # Cloned, because a module may work in place.
        return added(self.task.score(self.module(b.inputs.clone()), b.targets) for b in batches)
