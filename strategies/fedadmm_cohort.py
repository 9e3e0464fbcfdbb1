from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedsim import Aggregate, Cohort, Federation, InputError, Replies, Server, Strategy, Update
from fedsim.training.settings import ClientSettings

from .admm_clients import Criterion, check_criterion, inexactness, solve_locally
from .local_work import planned_weight

# Times the greatest relaxation this is 1, so a dual never moves past the gradient that it tracks.
_GREATEST_STRENGTH = 2 / 3
_LEAST_WEIGHT_IN_AVERAGE = 0.3


class FedADMMCohort(Strategy):
    """ADMM for small cohorts, with a penalty that needs no tuning. It is fedsim's own method.

    Client i, with the share a_i of all samples and K_i steps at the rate lr, has the penalty
    b_i = s / (lr K_i). It solves FedADMM-In's local problem from z, and sends one vector, d_i:

        d_i = r b_i (u_i - z),    l_i <- l_i - d_i,    r = 3 / (2 + p)

    where p is the cohort's share of the samples. The server averages the cohort's models, but all
    clients' duals. With means over the cohort that are weighted by a_i:

        m = z + mean d_i / mean b_i,    z <- m - sum_i a_i l_i / mean b_i

    At p = 1 that is FedADMM's step. The model that is scored and saved is a moving average of m,
    in which round t has the weight max(p, 0.3, 1/t).

    The duals remember old gradients, and so act as momentum. The strength s damps it. With c the
    cosine between mean d_i and sum_i a_i l_i before the step, s <- s exp(adaptation c), within
    `strength` and 2/3. So s rises while the cohort undoes the duals, and falls while it adds to
    them. No s moves the optimum. The log has `strength` and the cohort's mean `penalty`.

    The local problem and the stopping test are from Song, Wang and Zuazua, arXiv 2402.13989. The
    rest is not in their paper. Its nearest relative is FedDyn.
    """

    strength: float = Field(0.3, gt=0, le=1)
    """The initial and least s."""
    adaptation: NonNegativeFloat = 0.1
    """How fast s changes. 0 keeps it fixed."""
    over_relax: bool = True
    """false sets r = 1."""
    average: bool = True
    """false scores and saves each round's m. Training is the same."""
    convexity: PositiveFloat = 0.01
    """As in fedadmm-in. A larger one stops clients sooner."""
    criterion: Criterion | None = None
    """The stopping test, as in fedadmm-in. Left out: "estimate" under plain SGD, and otherwise
    clients train to the end."""

    takes_efforts = False

    def check(self, federation: Federation) -> dict[str, str]:
        if federation.settings.optimizer != "sgd":
            raise InputError(
                "client.optimizer: this strategy's penalty follows from how far SGD's steps carry "
                'a client, and would stifle Adam\'s. Set client.optimizer = "sgd", or choose '
                '"fedadmm-insa".'
            )
        check_criterion(self.criterion, federation.settings)
        return {}

    def server_state_is_mean_over(self) -> Literal["samples", "clients"]:
        # Only the dual must stay exact. A newcomer may dilute the others, as it does the dual.
        return "samples"

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        """`lead` is z less the moving average, which is the engine's model."""
        start = federation.start
        return {
            "dual": torch.zeros_like(start),
            "lead": torch.zeros_like(start),
            "strength": start.new_full((1,), self.strength),
        }

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"dual": torch.zeros_like(start)}

    def broadcast(self, server: Server) -> dict[str, Tensor]:
        # Where the loss is steep, rounds are stable for r < 4 / (2 + p).
        share = _share(server.federation.sizes[server.clients], server.federation)
        relaxation = 3 / (2 + share) if self.over_relax else 1.0
        return {
            "z": server.model + server.state["lead"],
            "strength": server.state["strength"],
            "relaxation": server.model.new_full((1,), relaxation),
        }

    def train(self, cohort: Cohort, _average: Tensor) -> Update:
        z, settings = cohort.received["z"], cohort.settings
        penalty = _penalties(cohort.received["strength"], cohort.lr, settings, cohort.sizes)
        criterion = self.criterion or ("estimate" if settings.is_plain_sgd else None)
        tolerance = inexactness(penalty, self.convexity) if criterion else None
        u = solve_locally(cohort, z, penalty, tolerance, estimate=criterion == "estimate")
        step = (cohort.received["relaxation"] * penalty).to(z) * (u - z)
        return Update(send={"dual_step": step}, keep={"dual": cohort.state["dual"] - step})

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        state, sizes = server.state, replies.sizes
        penalties = _penalties(state["strength"], server.lr, server.federation.settings, sizes)
        penalty = (sizes * penalties).sum() / sizes.sum()
        share, step = _share(sizes, server.federation), replies.mean("dual_step")

        mean = server.model + state["lead"] + step / penalty
        dual = state["dual"] - share * step
        z = mean - dual / penalty

        weight = max(share, _LEAST_WEIGHT_IN_AVERAGE, 1 / server.round) if self.average else 1.0
        model = server.model.lerp(mean, weight)
        strength = self._adapted(state["strength"], step, state["dual"])
        return Aggregate(
            model,
            keep={"dual": dual, "lead": z - model, "strength": strength},
            log={"strength": float(state["strength"]), "penalty": penalty},
        )

    def _adapted(self, strength: Tensor, step: Tensor, dual: Tensor) -> Tensor:
        undoing = torch.cosine_similarity(step, dual, dim=0)
        proposed = strength * (self.adaptation * undoing).exp()
        return proposed.clamp(self.strength, max(self.strength, _GREATEST_STRENGTH))


def _penalties(strength: Tensor, lr: float, settings: ClientSettings, sizes: Tensor) -> Tensor:
    return strength / (lr * planned_weight(settings, sizes))


def _share(sizes: Tensor, federation: Federation) -> float:
    return int(sizes.sum()) / federation.total_samples
