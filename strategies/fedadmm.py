from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedsim import Aggregate, Cohort, Federation, InputError, Replies, Server, Strategy, Update

from .admm_clients import solve_locally


class FedADMM(Strategy):
    """Consensus ADMM with a fixed number of local epochs.

    Client i, with the share a_i of all samples, keeps its last model u_i, a dual l_i and a
    penalty b_i. When it takes part it starts from the server's z:

        u_i <- descend on f_i(u) - <l_i, u - z> + b_i/2 |u - z|^2
        l_i <- l_i - b_i (u_i - z)

    The server sums over all clients, the absent ones with their stored values:

        z <- (sum_i a_i (b_i u_i - l_i) / sum_i a_i b_i + memory z) / (1 + memory)

    It keeps both sums running, from the cohort's changes. The log has the cohort's mean
    `penalty`, `primal_residual` b_i |u_i - previous u_i| and `dual_residual` |u_i - z|.

    Song, Wang and Zuazua, "FedADMM-InSa", Neural Networks 181 (2025), arXiv 2402.13989.
    """

    penalty: PositiveFloat = 1.0
    """Every client's initial penalty b_i (beta in the paper)."""
    memory: NonNegativeFloat = 0.0
    """The weight of the previous model in the server's step (delta)."""

    def tolerance(self, penalty: Tensor) -> Tensor | None:
        """By what factor the local gradient must shrink for a client to stop early."""
        return None

    def _estimates(self) -> bool:
        return False

    def next_penalty(self, penalty: Tensor, primal: Tensor, dual: Tensor) -> Tensor:
        return penalty

    def _safeguarded(self, cohort: Cohort, penalty: Tensor, proposed: Tensor) -> Tensor:
        return proposed

    def check(self, federation: Federation) -> dict[str, str]:
        local = federation.settings
        limit = 2 * (1 + local.momentum) / local.lr
        if local.nesterov:
            limit /= 1 + 2 * local.momentum
        if local.optimizer == "sgd" and local.clip_norm is None and self.penalty >= limit:
            raise InputError(
                f"strategy.penalty: at client.lr = {local.lr:g}, local descent diverges for any "
                f"penalty of {limit:g} or more. Lower the penalty or the rate."
            )
        return {}

    def server_state_is_mean_over(self) -> Literal["samples", "clients"]:
        return "samples"

    def server_state(self, federation: Federation) -> dict[str, Tensor]:
        penalty = federation.start.new_full((1,), self.penalty)
        return {"numerator": penalty * federation.start, "denominator": penalty}

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        penalty = torch.full((1,), self.penalty, dtype=torch.float64)
        return {"model": start, "dual": torch.zeros_like(start), "penalty": penalty}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        previous, dual, penalty = (cohort.state[name] for name in ("model", "dual", "penalty"))
        beta = penalty.to(z.dtype)
        u = solve_locally(cohort, z, penalty, self.tolerance(penalty), self._estimates())
        moved, gap = u - previous, u - z
        primal_residual = beta * moved.norm(dim=1, keepdim=True)
        dual_residual = gap.norm(dim=1, keepdim=True)
        proposed = self.next_penalty(penalty, primal_residual, dual_residual)
        next_penalty = self._safeguarded(cohort, penalty, proposed)
        send = {"numerator": beta * (moved + gap)}
        if next_penalty is not penalty:
            change = next_penalty - penalty
            send |= {"next_numerator": change.to(z.dtype) * u, "next_denominator": change}
        return Update(
            send=send,
            keep={"model": u, "dual": dual - beta * gap, "penalty": next_penalty},
            log={
                "penalty": next_penalty,
                "primal_residual": primal_residual,
                "dual_residual": dual_residual,
            },
        )

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        numerator = server.state["numerator"] + replies.sum("numerator")
        denominator = server.state["denominator"]
        z = (numerator / denominator + self.memory * server.model) / (1 + self.memory)
        # A changed penalty counts from the next round on.
        if "next_numerator" in replies:
            numerator = numerator + replies.sum("next_numerator")
            denominator = denominator + replies.sum("next_denominator")
        return Aggregate(model=z, keep={"numerator": numerator, "denominator": denominator})
