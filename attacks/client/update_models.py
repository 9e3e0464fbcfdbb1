"""Cheap models of a whole round of local training, whatever the order of its batches."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from fedsim.data.samples import Samples

from ..cases.observation import Observation
from .dropout import switched_on
from .factors import Factors, factored_layers, factors_of
from .simulation import gradient_at, weights_along
from .soft_gates import SoftGates

_SHARE_RATE, _PLACE_RATE = 0.03, 0.003
_SHARE_PRIOR = 0.1
_ADAMS_PLACE = 0.4  # of the path's middle: the first gradients weigh most in Adam's mean
_NOISE_FLOOR, _SIGN_SOFTNESS = 1e-4, 0.3


class UpdateModel(ABC):
    """Gives a guess's `Observation.mean_gradient`, up to the scale of each layer.

    After several steps the samples have not counted alike. Momentum favours early batches, a short
    batch favours its samples, and errors shrink. So each sample's share is learnt with the guess.
    """

    def __init__(self, view: Observation) -> None:
        self.view = view
        self._log_shares = view.start.new_zeros(view.samples).requires_grad_()
        self._learns_shares = view.steps > 1 and view.model.is_separable

    @abstractmethod
    def __call__(
        self, inputs: Tensor, targets: Tensor, gates: SoftGates | None
    ) -> list[Tensor]: ...

    @property
    def variables(self) -> list[tuple[Tensor, float]]:
        """What is learnt beside the guess, each with its rate."""
        return [(self._log_shares, _SHARE_RATE)] if self._learns_shares else []

    def penalty(self) -> Tensor:
        return _SHARE_PRIOR * self._log_shares.square().mean()

    def _shares(self) -> Tensor | None:
        return self._log_shares.exp() if self._learns_shares else None


class InterpolatedPath(UpdateModel):
    """SGD's update, from the gradients at some points between the model sent and that returned.

    One point stays in the middle. Several begin at the nodes of Gauss's quadrature, and their
    places are learnt for each tensor, since the layers do not move in step.
    """

    def __init__(self, view: Observation, points: int = 1) -> None:
        super().__init__(view)
        nodes, weights = np.polynomial.legendre.leggauss(min(points, view.steps))
        self._path = list(zip(view.split(view.start), view.split(view.update), strict=True))
        places = view.start.new_tensor((1 + nodes) * view.middle)
        self._places = places[:, None].repeat(1, len(self._path)).requires_grad_()
        self._log_weights = view.start.new_tensor(weights / 2).log().requires_grad_()
        self._middle = weights_along(view, view.middle) if len(nodes) == 1 else None

    @property
    def variables(self) -> list[tuple[Tensor, float]]:
        own = [(self._places, _PLACE_RATE), (self._log_weights, _SHARE_RATE)]
        return super().variables + (own if self._middle is None else [])

    def __call__(self, inputs: Tensor, targets: Tensor, gates: SoftGates | None) -> list[Tensor]:
        view, shares = self.view, self._shares()
        if self._middle is not None:
            return gradient_at(view, self._middle, inputs, targets, gates, shares)
        self._places.data.clamp_(0, 1)
        terms = []
        for places, weight in zip(self._places, self._log_weights.softmax(dim=0), strict=True):
            point = [w + a * d for (w, d), a in zip(self._path, places, strict=True)]
            terms.append(
                [weight * g for g in gradient_at(view, point, inputs, targets, gates, shares)]
            )
        return [torch.stack(parts).sum(dim=0) for parts in zip(*terms, strict=True)]


class MeanAdamStep(UpdateModel):
    """Adam's mean step, m / sqrt(m^2 + v), where a batch's gradient has the mean m and variance v.

    The variance comes from the choice of each batch and from dropout. It is known for dense and
    convolutional layers. Other layers' steps are taken as the softened signs of their gradient.
    """

    def __init__(self, view: Observation, examples: Samples) -> None:
        super().__init__(view)
        self._weights = weights_along(view, _ADAMS_PLACE * view.middle)
        self._layers = factored_layers(view, examples) if view.model.is_separable else []
        self._inflations = self._inflations_by_dropout(examples)
        own = math.ceil(view.samples / view.clients)
        sizes = torch.ones(own).split(view.batch_size)
        self._per_batch = sum(1 / len(batch) for batch in sizes) / len(sizes)
        self._per_client = 1 / own

    def __call__(self, inputs: Tensor, targets: Tensor, gates: SoftGates | None) -> list[Tensor]:
        view = self.view
        steps: dict[int, Tensor] = {}
        if self._layers:
            found = factors_of(view, self._layers, self._weights, Samples(inputs, targets), gates)
            for layer, factors, inflation in zip(
                self._layers, found, self._inflations, strict=True
            ):
                steps |= layer.parts_of(self._step(factors, inflation), self._weights)
        if len(steps) < len(self._weights):
            gradients = gradient_at(view, self._weights, inputs, targets, gates, self._shares())
            steps = dict(enumerate(map(_softened_signs, gradients))) | steps
        return [steps[place] for place in range(len(self._weights))]

    def _step(self, factors: Factors, inflation: float) -> Tensor:
        if (shares := self._shares()) is not None:
            factors = Factors(factors.errors * shares[:, None, None], factors.inputs)
        mean = factors.sum() / self.view.samples
        # Batches are drawn without replacement, so a full one varies by dropout alone.
        spread = inflation * self._per_batch - self._per_client
        if spread < _NOISE_FLOOR * self._per_batch:
            return _softened_signs(mean)
        variance = factors.sum_of_squares() * (spread / self.view.samples)
        floor = _NOISE_FLOOR * variance.detach().mean() + 1e-30
        return mean * torch.addcmul(variance + floor, mean, mean).rsqrt()

    def _inflations_by_dropout(self, examples: Samples) -> list[float]:
        """By how much dropout raises the mean square of each layer's gradients."""
        view = self.view
        if not (view.dropout and self._layers):
            return [1.0] * len(self._layers)

        def squares() -> Tensor:
            found = factors_of(view, self._layers, self._weights, examples)
            return torch.stack([factors.sum_of_squares().sum() for factors in found])

        without = squares()
        with switched_on(view.model.module, view.dropout):
            return (squares() / without).nan_to_num(1, 1, 1).clamp(min=1).tolist()


def _softened_signs(gradient: Tensor) -> Tensor:
    return gradient / (gradient.abs() + _SIGN_SOFTNESS * gradient.detach().abs().mean() + 1e-20)
