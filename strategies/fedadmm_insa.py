import torch
from pydantic import Field
from torch import Tensor

from .fedadmm_in import FedADMMIn


class FedADMMInSa(FedADMMIn):
    """FedADMM-In in which each client also adapts its own penalty.

    After training, with the residuals p = b_i |u_i - previous u_i| and d = |u_i - z|:

        b_i <- b_i factor    if d > balance p
        b_i <- b_i / factor  if p > balance d

    Song, Wang and Zuazua, "FedADMM-InSa", Neural Networks 181 (2025), arXiv 2402.13989.
    """

    balance: float = Field(5.0, ge=1)
    """How many times larger one residual may be than the other (mu)."""
    factor: float = Field(2.0, ge=1)
    """By how much a penalty changes (tau)."""

    def unused_options(self) -> dict[str, str]:
        return {"balance": "at strategy.factor = 1 no penalty changes"} if self.factor == 1 else {}

    def next_penalty(self, penalty: Tensor, primal: Tensor, dual: Tensor) -> Tensor:
        raised = torch.where(dual > self.balance * primal, penalty * self.factor, penalty)
        return torch.where(primal > self.balance * dual, penalty / self.factor, raised)
