from torch import Tensor

from ..optimisation.search import Guess, Search, step_decay
from .inverting_gradients import InvertingGradients

_SHARE_RATE = 0.001


class SME(InvertingGradients):
    """Surrogate model extension: inverting gradients at a learnt point along the update D.

        minimise 1 - cos(grad f(w0 + a D; x), g) + total_variation TV(x),    over x and a in [0, 1]

    Zhu, Yao and Blaschko, "Surrogate Model Extension", ICML 2023.
    """

    def reconstruct(self, search: Search) -> Guess:
        view = search.view
        share = view.start.new_full((), 0.5).requires_grad_()
        path = list(zip(view.split(view.start), view.split(view.update), strict=True))

        def objective(inputs: Tensor, targets: Tensor, _: float) -> Tensor:
            share.data.clamp_(0, 1)
            return self.loss(search, [w + share * d for w, d in path], inputs, targets)

        start, others = search.initial_guess(0.25), [(share, _SHARE_RATE)]
        found = search.minimise(objective, start, self.iterations, self.lr, step_decay, others)
        search.diagnostics["surrogate_share"] = share.item()
        return found
