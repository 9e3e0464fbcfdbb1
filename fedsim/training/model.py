"""A module and its task, as a function of flat parameters."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.samples import Request, SampleStore
from fedsim.training.dropout import HashedDropout, MaskKeys
from fedsim.training.layout import Buffers, Layout
from fedsim.training.module_with_loss import ModuleWithLoss, is_of_loss, name_of
from fedsim.training.probing.traits import Traits
from fedsim.training.recurrent import RECURRENT, DifferentiableRecurrence
from fedsim.training.tasks import Task, added

_EVALUATION_BYTES, _MOST_EVALUATION_BYTES = 16 * 2**20, 256 * 2**20

# So that a server and a node in one process put a pretrained body on the GPU once.
_MOVED_CONSTANTS: WeakKeyDictionary[ModuleWithLoss, dict[tuple[str, torch.device], Tensor]]
_MOVED_CONSTANTS = WeakKeyDictionary()


@dataclass
class Model:
    with_loss: ModuleWithLoss
    traits: Traits
    layout: Layout
    device: torch.device
    evaluation_batch_size: int | None = None

    def __post_init__(self) -> None:
        self._mode: tuple[bool, bool] | None = None

    @property
    def module(self) -> nn.Module:
        return self.with_loss.module

    @property
    def task(self) -> Task:
        return self.with_loss.task

    @property
    def is_separable(self) -> bool:
        """Whether a batch can be padded or cut without changing any example's loss."""
        traits = self.traits
        return self.task.per_example and not (traits.mixes_examples or traits.reads_batch_size)

    @property
    def evaluation_size(self) -> int:
        example = self.traits.bytes_per_example
        usual = min(max(64, _EVALUATION_BYTES // example), 1 + _MOST_EVALUATION_BYTES // example)
        return self.evaluation_batch_size or usual

    def dropout(self, keys: MaskKeys, row: Tensor | int = 0) -> AbstractContextManager[object]:
        """For one forward pass of the client at `row` of `keys`."""
        return HashedDropout(keys, row) if self.traits.has_hashed_dropout else nullcontext()

    def recurrence(self) -> AbstractContextManager[object]:
        """For a forward pass that is to be differentiated."""
        has_cudnn = self.device.type == "cuda" and not RECURRENT.isdisjoint(self.traits.operations)
        return DifferentiableRecurrence() if has_cudnn else nullcontext()

    def copy_to(self, device: torch.device) -> "Model":
        """The copy shares the frozen parameters that training leaves alone."""
        frozen = [
            name_of(path)
            for path, value in self.with_loss.named_parameters()
            if type(value) is nn.Parameter and not value.requires_grad
        ]
        changing = {*self.traits.changed_tensors, *self.layout.parameters.names}
        shared = {name for name in frozen if name not in changing} | self.with_loss.constants
        copied = self.with_loss.copy(shared)
        if device.type == "cuda" and self.device.type == "cpu":
            moved = _MOVED_CONSTANTS.setdefault(self.with_loss, {})
            for name in shared:
                if (name, device) not in moved:
                    moved[name, device] = copied.tensor(name).detach().to(device)
                copied.tensor(name).data = moved[name, device]
        return replace(self, with_loss=copied.to(device), device=device)

    def converted(self, dtype: torch.dtype) -> "Model":
        """A copy in another precision."""
        copied = self.copy_to(self.device).with_loss.cast(dtype)
        trainable, buffers = (
            {name: copied.tensor(name) for name in names}
            for names in (self.layout.parameters.names, self.layout.buffer_names)
        )
        return replace(self, with_loss=copied, layout=Layout(trainable, buffers, dtype))

    def read(self) -> tuple[Tensor, Buffers]:
        return self.layout.read(self.with_loss)

    def write(self, parameters: Tensor, buffers: Buffers) -> None:
        self.layout.write(self.with_loss, parameters, buffers)

    def loss_state(self) -> dict[str, Tensor]:
        """The tensors of the loss that training changes."""
        names = filter(is_of_loss, self.layout.parameters.names + self.layout.buffer_names)
        return {name: self.with_loss.tensor(name).detach() for name in names}

    def at(self, parameters: Tensor, buffers: Buffers) -> "Model":
        """This model with these values: a copy, if running it would leave other traces in it."""
        model = self if self.traits.leaves_no_trace else self.copy_to(self.device)
        model.write(parameters, buffers)
        return model

    def unsent_fingerprints(self) -> dict[str, object]:
        """Of the tensors that are taken to be constant."""
        sent = {*self.layout.parameters.names, *self.layout.buffer_names}
        tensors = [*self.with_loss.named_parameters(), *self.with_loss.named_buffers()]
        return {
            name_of(path): repr(value.detach().abs().sum().item())
            for path, value in tensors
            if name_of(path) not in sent and name_of(path) not in self.traits.changed_tensors
        }

    @contextmanager
    def training_only(self, names: Collection[str] | None) -> Iterator[None]:
        """Meanwhile only these parameters get gradients. None stands for all."""
        resting = (
            [] if names is None else [n for n in self.layout.parameters.names if n not in names]
        )
        for name in resting:
            self.with_loss.tensor(name).requires_grad_(False).grad = None
        try:
            yield
        finally:
            for name in resting:
                self.with_loss.tensor(name).requires_grad_(True)

    def set_mode(self, training: bool, batch_size: int) -> None:
        """A batch of one has no variance, so pointwise BatchNorm uses its running statistics."""
        mode = (training, batch_size == 1)
        if mode != self._mode:
            self.with_loss.train(training)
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
        """One client's loss on a batch, and its buffers afterwards, as a function of tensors."""
        values = [*weights, *buffers]
        state = {path: values[place] for path, place in self._places.items()}
        arguments = inputs, targets, shares
        loss = torch.func.functional_call(self.with_loss, state, arguments, tie_weights=False)
        # A module may replace a buffer instead of changing it in place.
        after = {place: state[path] for path, place in reversed(self._places.items())}
        return loss, [after[place] for place in range(len(weights), len(values))]

    def outputs(self, weights: Sequence[Tensor], buffers: Sequence[Tensor], inputs: Tensor) -> Any:
        """The module's, as a function of tensors."""
        values = [*weights, *buffers]
        state = {path: values[place] for path, place in self._places.items()}
        return torch.func.functional_call(self.with_loss, state, (inputs, None), tie_weights=False)

    @cached_property
    def _places(self) -> dict[str, int]:
        """For each path to one of the layout's tensors, its place there.

        A layer that is registered twice has one path. `functional_call` would swap its tensors
        twice, and then put the wrong ones back.
        """
        names = self.layout.parameters.names + self.layout.buffer_names
        places = {id(self.with_loss.tensor(name)): place for place, name in enumerate(names)}
        return {
            path: places[id(value)]
            for prefix, part in self.with_loss.named_modules()
            for listing in (part.named_parameters, part.named_buffers)
            for path, value in listing(prefix, recurse=False, remove_duplicate=False)
            if id(value) in places
        }

    @torch.no_grad()
    def score(self, parameters: Tensor, buffers: Buffers, samples: SampleStore) -> dict[str, float]:
        """The loss and the task's metrics, each summed over `samples`, and their `count`."""
        model = self.at(parameters, buffers)
        return added(model.task.score(*batch) for batch in model.predictions(samples))

    @torch.no_grad()
    def predictions(self, samples: SampleStore) -> Iterator[tuple[Any, Tensor]]:
        """The outputs in evaluation mode and the targets, batch by batch."""
        size, rows = self.evaluation_size, np.arange(len(samples))
        self.set_mode(False, size)
        self.with_loss.follow_settings()
        for batch in samples.batches(Request(rows[start : start + size]) for start in rows[::size]):
            inputs, targets = batch.map(lambda values: values.to(self.device))
            yield self.task.call(self.module, inputs, targets), targets
