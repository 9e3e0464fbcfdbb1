import math

from pydantic import NonNegativeFloat, PositiveFloat

from fedsim import Aggregate, Federation, InputError, Replies, Server

from .own_models import OwnModels, brownian, publish


class EnsembleLangevin(OwnModels):
    """Langevin dynamics preconditioned by the covariance of the clients' models (ALDI).

    With N models of d parameters, their mean m and their covariance C (divided by N):

        x_i <- x_i - lr C grad f(x_i) + lr noise^2/2 (d + 1)/N (x_i - m)
                   + noise sqrt(lr / N) sum_k (x_k - m) xi_ik

    Garbuno-Inigo, Nüsken and Reich, "Affine Invariant Interacting Langevin Dynamics for Bayesian
    Inference", SIAM Journal on Applied Dynamical Systems 19 (2020).
    """

    noise: NonNegativeFloat = 0.2
    """The deviation of the noise (sigma); sqrt(2) samples exp(-f)."""
    spread: PositiveFloat = 1.0
    """Each coordinate of a client's initial model is moved by up to this much, uniformly."""

    def check(self, federation: Federation) -> dict[str, str]:
        needed, clients = len(federation.start) + 2, int(federation.sizes.count_nonzero())
        if clients < needed:
            raise InputError(
                f"strategy.name: an ensemble explores only the space that it spans, so "
                f"{needed - 2:,} parameters need {needed:,} clients with data, and there are "
                f'{clients:,}. Use more clients, a smaller model, or "isgd".'
            )
        return {}

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        x = server.rows("models", replies.clients)
        ensemble = server.rows("models", server.federation.sizes.nonzero()[:, 0])
        (count, dimension), mean = ensemble.shape, ensemble.mean(dim=0)
        deviations = ensemble - mean
        drift = replies.each("step") @ (deviations.T @ deviations / count)
        repulsion = self.noise**2 / 2 * (dimension + 1) / count * (x - mean)
        mixing = brownian(server, self.noise, x.new_empty(len(replies), count))
        move = drift + server.lr * repulsion + mixing @ deviations / math.sqrt(count)
        return publish(server, replies, x + move)
