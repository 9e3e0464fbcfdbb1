"""A strategy's own loss, which sees the batch, inner features and other models' outputs."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedsim.core.errors import InputError, suggest
from fedsim.data.samples import Collated
from fedsim.training.model import Model
from fedsim.training.tasks import output_tensors

OtherModels = Callable[[Tensor, Tensor | None, Tensor | int], tuple[Tensor, list[Tensor]]]
"""From a strategy's parameters and buffers, and a client's row, to all the model's tensors."""


class Forward(NamedTuple):
    loss: Tensor
    """The scenario's own loss, as the batch's mean."""
    outputs: Any
    """What the module returned."""
    features: Tensor
    """The input of the chosen layer. A model without a head has its outputs here."""


class Runner(NamedTuple):
    """A model at some values, and how to take its loss on inputs and targets."""

    model: Model
    loss: Callable[[Any, Tensor], Tensor]


class LocalBatch:
    """One client's batch, as `Cohort.descend` and `Cohort.evaluate` hand it to a function."""

    def __init__(
        self,
        samples: Collated,
        row: Tensor | int,
        own: Runner,
        other: Callable[[Tensor, Tensor | None], Runner],
    ) -> None:
        self.inputs = samples.inputs
        self.targets = samples.targets
        self.row = row
        """The client's place in the cohort. Use it only as an index, as in `previous[row]`."""
        self._own, self._other = own, other

    def forward(
        self,
        parameters: Tensor | None = None,
        buffers: Tensor | None = None,
        *,
        layer: str | None = None,
        inputs: Any = None,
    ) -> Forward:
        """Run the client's model; or with `parameters`, `[P]`, another one.

        Another model runs in evaluation mode and gets no gradient. Its `buffers` are by default
        those with which this descent began. The result has `loss`, `outputs` and `features`, which
        are the input of the `layer` of that name, by default the head. `inputs` replace the
        batch's.
        """
        runner = self._own if parameters is None else self._other(parameters, buffers)
        samples = Collated(self.inputs if inputs is None else inputs, self.targets)
        with nullcontext() if parameters is None else torch.no_grad():
            return _watched(runner, samples, layer)


@dataclass(frozen=True)
class BatchLoss:
    function: Callable[[LocalBatch], Tensor]
    whole_model: OtherModels

    def __call__(
        self,
        samples: Collated,
        row: Tensor | int,
        own: Runner,
        other: Callable[[Tensor, list[Tensor]], Runner],
    ) -> Tensor:
        def at(parameters: Tensor, buffers: Tensor | None) -> Runner:
            return other(*self.whole_model(parameters, buffers, row))

        loss = self.function(LocalBatch(samples, row, own, at))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError("the loss must return a tensor of one number, such as a batch's mean")
        return loss.reshape(())


def _watched(runner: Runner, samples: Collated, layer: str | None) -> Forward:
    module, seen = runner.model.module, dict[str, Any]()
    layer = runner.model.traits.head if layer is None else layer

    def keep_features(_: object, arguments: Any, named: Any) -> None:
        seen["features"] = output_tensors([arguments, named])[0].clone()

    hooks = [module.register_forward_hook(lambda _, __, outputs: seen.update(outputs=outputs))]
    try:
        if layer is not None:
            found = _layer(module, layer)
            hooks.append(found.register_forward_pre_hook(keep_features, with_kwargs=True))
        loss = runner.loss(*samples.clone())
    finally:
        for hook in hooks:
            hook.remove()
    if "outputs" not in seen or (layer is not None and "features" not in seen):
        unseen = f"the layer '{layer}'" if "outputs" in seen else "the module's forward"
        raise InputError(
            f"strategy: its loss needs {unseen}, which training this model does not call. Name "
            "another layer, or choose another model or strategy."
        )
    features = output_tensors(seen["outputs"])[0] if layer is None else seen["features"]
    forward = Forward(loss, seen["outputs"], features)
    if features.device != loss.device:  # the module is on Apple's GPU
        forward = tree_map_only(Tensor, lambda values: values.to(loss.device), forward)
    return forward


def _layer(module: torch.nn.Module, name: str) -> torch.nn.Module:
    try:
        return module.get_submodule(name)
    except AttributeError:
        hint = suggest(name, [own for own, _ in module.named_modules() if own])
        raise InputError(f"strategy: the model has no layer '{name}'. {hint}") from None
