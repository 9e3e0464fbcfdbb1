"""Matching the statistics that BatchNorm layers saw.

BatchNorm makes a gradient blind to the inputs' brightness and contrast, but a client that sends its
running statistics gives both away.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsim.training.probing.traits import batch_statistics_layers

from ..cases.observation import Observation
from .layers import input_hooks

_PLAUSIBLE_DEVIATION = 0.25  # of pixels in [0, 1], where the data's own is not known


class NormStatistics:
    def __init__(self, view: Observation) -> None:
        self._space = view.space
        packing = view.model.layout.floats
        before, after = (
            dict(zip(packing.names, packing.split(flat), strict=True))
            for flat in (view.buffers.floats, view.end_floats)
        )
        norms = {n: m for n, m in view.model.module.named_modules() if isinstance(m, _BatchNorm)}
        view.model.set_mode(True, view.batch_size)
        self._normalises = bool(batch_statistics_layers(view.model.module))
        self._targets: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        for name, layer in norms.items():
            keys = f"{name}.running_mean", f"{name}.running_var"
            if (
                keys[0] in before
                and layer.momentum
                and not torch.equal(before[keys[1]], after[keys[1]])
            ):
                kept = (1 - layer.momentum) ** view.steps
                mean, variance = ((after[key] - kept * before[key]) / (1 - kept) for key in keys)
                self._targets[layer] = mean, variance.clamp(min=0) + layer.eps
        self._found: dict[nn.Module, list[Tensor]] = {}

    def recording(self) -> AbstractContextManager[None]:
        """Record the layers' input statistics during this block's forward passes."""
        self._found = {layer: [] for layer in self._targets}

        def hook(layer: nn.Module, inputs: Tensor) -> None:
            if layer.training:
                values = inputs.transpose(0, 1).flatten(1)
                self._found[layer].append(torch.stack([values.mean(dim=1), values.var(dim=1)]))

        return input_hooks(self._targets, hook)

    def distance(self, guess: Tensor) -> Tensor:
        """The distance from the client's statistics or, if it withheld them, from typical ones."""
        means = {
            layer: torch.stack(rows).mean(dim=0) for layer, rows in self._found.items() if rows
        }
        errors = [_mismatch(m[0], m[1], *self._targets[layer]) for layer, m in means.items()]
        if errors:
            return torch.stack(errors).mean()
        if not self._normalises:
            return guess.new_zeros(())
        space, one = self._space, guess.new_ones(())
        if space.is_image and space.spec.input_scaling.std == (1.0,):
            return _mismatch(guess.mean(), guess.var(), one / 2, one * _PLAUSIBLE_DEVIATION**2)
        inputs = space.to_model(guess)
        return _mismatch(inputs.mean(), inputs.var(), 0 * one, one)


def _mismatch(mean: Tensor, variance: Tensor, true_mean: Tensor, true_variance: Tensor) -> Tensor:
    """The squared Wasserstein distance between two Gaussians, relative to the true variance."""
    apart = (mean - true_mean).square() + (
        (variance + 1e-12).sqrt() - true_variance.sqrt()
    ).square()
    return apart.sum() / true_variance.sum()
