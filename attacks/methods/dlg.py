from torch import Tensor

from ..client.simulation import gradient_at, weights_along
from ..optimisation.distances import relative_squared
from ..optimisation.search import Guess, Search
from .method import Method


class DLG(Method):
    """Deep leakage from gradients: L-BFGS on the squared distance between gradients.

        minimise |grad f(w0; x) - g|^2,    g the update's mean gradient

    Zhu, Liu and Han, "Deep Leakage from Gradients", NeurIPS 2019.
    """

    def reconstruct(self, search: Search) -> Guess:
        view = search.view
        weights, target = weights_along(view, 0), view.split(view.mean_gradient)

        def objective(inputs: Tensor, targets: Tensor, _: float) -> Tensor:
            return relative_squared(gradient_at(view, weights, inputs, targets), target)

        return search.minimise(objective, search.initial_guess(0.25), self.iterations, lr=None)
