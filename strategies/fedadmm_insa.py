import torch
from pydantic import Field
from torch import Tensor

from fedsim import Cohort

from .fedadmm_in import FedADMMIn
from .local_work import planned_weight

_LEAST_DAMPING = 0.25


class FedADMMInSa(FedADMMIn):
    """FedADMM-In in which each client also adapts its own penalty.

    After training, with the residuals p = b_i |u_i - previous u_i| and d = |u_i - z|:

        b_i <- b_i factor    if d > balance p
        b_i <- b_i / factor  if p > balance d

    That rule assumes that a client can solve its local problem. K steps at the rate lr cannot once
    b_i lr K is small: the rule then halves b_i in every round, and each halving doubles the
    server's step. So a safeguard, which is not in the paper, lowers b_i only while b_i lr K stays
    at least 1/4, and raises it only while b_i lr stays at most 1.

    Song, Wang and Zuazua, "FedADMM-InSa", Neural Networks 181 (2025), arXiv 2402.13989.
    """

    balance: float = Field(5.0, ge=1)
    """How many times larger one residual may be than the other (mu)."""
    factor: float = Field(2.0, ge=1)
    """By how much a penalty changes (tau)."""
    safeguard: bool | None = None
    """false is exactly the published rule, whose loss can explode. Left out: true."""

    def unused_options(self) -> dict[str, str]:
        idle = ("balance", "safeguard") if self.factor == 1 else ()
        return dict.fromkeys(idle, "at strategy.factor = 1 no penalty changes")

    def next_penalty(self, penalty: Tensor, primal: Tensor, dual: Tensor) -> Tensor:
        raised = torch.where(dual > self.balance * primal, penalty * self.factor, penalty)
        return torch.where(primal > self.balance * dual, penalty / self.factor, raised)

    def _safeguarded(self, cohort: Cohort, penalty: Tensor, proposed: Tensor) -> Tensor:
        if self.safeguard is False:
            return proposed
        damping = proposed * cohort.lr * planned_weight(cohort.settings, cohort.sizes)
        is_safe = torch.where(
            proposed < penalty, damping >= _LEAST_DAMPING, proposed * cohort.lr <= 1
        )
        return torch.where(is_safe, proposed, penalty)
