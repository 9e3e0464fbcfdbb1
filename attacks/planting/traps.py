"""Weights under which each unit of a dense layer fires for about one of the cohort's samples.

The unit's row of the summed update is then a multiple of [sample, 1]. The architecture stays as it
is, and all clients get the same weights. After Boenisch et al., "When the Curious Abandon Honesty",
EuroS&P 2023.

Adam would leave only that row's signs. So the output is saturated for one class, whose gradients
are then far below Adam's epsilon, where its step is proportional to them.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.data.samples import Samples
from fedsim.training.settings import ADAM_EPSILON

from ..cases.case import UnattackableError
from ..cases.observation import Observation
from ..client.layers import AttackedLayer, forward_with_hook, inputs_of, layers_of

# The size of the traps' outputs, and the share of that by which a sample moves a trap. The move
# must leave the trap as it is, and outlast rounding and noise. Adam is linear only in tiny moves.
_SIZES_FOR_SGD, _SIZES_FOR_ADAM = (3.0, 1e-2), (1e-3, 1e-3)
_PASSING, _LAST = 0.1, 0.01  # the later layers' biases, and the last one's weights


class Traps:
    """In the first of the dense layers that a model ends in. `view` brings the honest model."""

    def __init__(self, view: Observation, public: Samples) -> None:
        self._view, self._layers = view, _dense_tail(view, public)
        self.units = len(view.split(view.start)[self._layers[0].parts["bias"]])
        is_sgd = view.settings.optimizer == "sgd"
        self._scale, self._step = _SIZES_FOR_SGD if is_sgd else _SIZES_FOR_ADAM
        self._require_rectifiers(public)

    @torch.no_grad()
    def features(self, inputs: Tensor) -> Tensor:
        """What the traps see of these samples."""
        view = self._view
        view.model.write(view.start, view.buffers)
        view.model.set_mode(False, len(inputs))
        forward = partial(view.model.with_loss, view.space.to_model(inputs), None)
        return inputs_of([self._layers[0].module], forward)[0]

    def planted(self, halfspaces: Tensor, visible_class: int) -> Tensor:
        """The parameters under which a unit fires where `halfspaces` . [features, 1] > 0."""
        view, settings = self._view, self._view.settings
        first, *middle, last = self._layers
        tensors = [weights.clone() for weights in view.split(view.start)]
        for place, values in first.parts_of(self._scale * halfspaces, tensors).items():
            tensors[place] = values
        for layer in middle:
            weight = tensors[layer.parts["weight"]]
            weight.fill_(_PASSING if settings.optimizer != "sgd" else 1 / len(weight))
            tensors[layer.parts["bias"]].fill_(_PASSING)
        head = torch.zeros_like(last.matrix(tensors))
        other = int(visible_class == 0 and len(head) > 1)
        head[other, :-1] = _LAST if settings.optimizer == "sgd" else _PASSING
        tensors = list((dict(enumerate(tensors)) | last.parts_of(head, tensors)).values())
        self._calibrate(tensors, visible_class, other)
        return view.model.layout.parameters.join(tensors)

    def read(self, planted: Tensor, update: Tensor) -> Tensor:
        """For each unit that fired, a weighted mean of the features that fired it."""
        start = planted.double()
        seen = replace(self._view, start=start, end=start + update.double())
        rows = self._layers[0].matrix(seen.split(seen.mean_gradient))
        moved = rows[:, -1].abs() * seen.settings.lr * seen.steps
        has_fired = moved > torch.finfo(planted.dtype).eps * self._scale
        return (rows[has_fired, :-1] / rows[has_fired, -1:]).to(planted)

    def _calibrate(self, tensors: list[Tensor], visible_class: int, other: int) -> None:
        """Give a trap's gradient from one sample the size at which it moves as planned."""
        view, (_, *later) = self._view, self._layers
        signal, slopes = torch.zeros(self.units), torch.eye(self.units)[0]
        for layer in later:
            matrix = layer.matrix(tensors)
            signal, slopes = (
                matrix @ functional.pad(signal, (0, 1), value=1),
                matrix[:, :-1] @ slopes,
            )
        gain = float(slopes[other]) / view.batch_size
        if view.settings.optimizer == "sgd":
            tensors[later[0].parts["weight"]] *= self._step * self._scale / view.settings.lr / gain
            return
        gap, bias = math.log(gain / (self._step * ADAM_EPSILON)), tensors[later[-1].parts["bias"]]
        if len(bias) == 1:  # one logit: the second class against the first
            bias.fill_((gap if visible_class else -gap) - float(signal))
        else:
            bias[visible_class] = float(signal[other]) + gap

    def _require_rectifiers(self, public: Samples) -> None:
        """A unit that fires for no sample must get no gradient."""
        view = self._view
        silent = torch.zeros(self.units, self.features(public.inputs[:2]).shape[1] + 1)
        silent[:, -1] = -1
        weights = [w.clone().requires_grad_() for w in view.split(self.planted(silent, 0))]
        loss = view.loss(weights, *public[:8].tensors)
        if torch.autograd.grad(loss, weights[self._layers[0].parts["bias"]])[0].any():
            raise _unsuited()


def _dense_tail(view: Observation, public: Samples) -> list[AttackedLayer]:
    if view.space.is_text or not view.space.has_classes:
        raise _unsuited()
    calls: list[tuple[nn.Module, Tensor]] = []
    inputs = view.space.to_model(public.inputs[:2])
    forward_with_hook(view, view.start, inputs, lambda *call: calls.append(call))
    known = {layer.module: layer for layer in layers_of(view)}
    tail: list[AttackedLayer] = []
    for module, given in reversed(calls):
        if not (known[module].is_dense and given.dim() == 2 and "bias" in known[module].parts):
            break
        tail.insert(0, known[module])
    if len(tail) < 2:
        raise _unsuited()
    return tail


def _unsuited() -> UnattackableError:
    return UnattackableError(
        "This lying server takes a classifier of rows or images that ends in two or more dense "
        "layers, with biases and ReLUs. Another model may still be open to another server."
    )
