from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from ..client.simulation import gradient_at, weights_along
from ..optimisation.distances import cosine
from ..optimisation.search import Guess, Search, step_decay
from .method import Method


class InvertingGradients(Method):
    """Inverting gradients: Adam on the angle between gradients, with total variation.

        minimise 1 - cos(grad f(w0; x), g) + total_variation TV(x),    g the update's mean gradient

    Geiping, Bauermeister, Dröge and Moeller, "Inverting Gradients", NeurIPS 2020.
    """

    lr: PositiveFloat = 0.25
    """Adam's rate, cut tenfold at 3/8, 5/8 and 7/8 of the iterations."""
    total_variation: NonNegativeFloat = 0.04
    """The weight of the mean absolute difference between neighbouring pixels."""

    def loss(
        self, search: Search, weights: list[Tensor], inputs: Tensor, targets: Tensor
    ) -> Tensor:
        view = search.view
        angle = cosine(gradient_at(view, weights, inputs, targets), view.split(view.mean_gradient))
        return angle + self.total_variation * view.space.total_variation(inputs)

    def reconstruct(self, search: Search) -> Guess:
        weights = weights_along(search.view, 0)

        def objective(inputs: Tensor, targets: Tensor, _: float) -> Tensor:
            return self.loss(search, weights, inputs, targets)

        return search.minimise(
            objective, search.initial_guess(0.25), self.iterations, self.lr, step_decay
        )
