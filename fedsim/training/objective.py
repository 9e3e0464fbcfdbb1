"""What a strategy adds to a client's loss."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers


@dataclass(frozen=True)
class Pull:
    """The term strength/2 |u - toward|^2.

    `toward` is `[P]` or `[clients, P]`; `strength` is a number or `[clients, 1]`.
    """

    toward: Tensor
    strength: float | Tensor


@dataclass(frozen=True)
class Terms:
    """The local objective is f(u) + pull + <linear, u> + penalty(u).

    The first two are data, which a fused step can apply and a recorder can store.
    """

    pull: Pull | None = None
    linear: Tensor | None = None
    penalty: Callable[[Tensor], Tensor] | None = None

    def select(self, rows: Integers, like: Tensor) -> "Terms":
        """The terms of some clients, a row for each. `like` is the cohort's `[clients, P]`."""
        pull, penalty = self.pull, self.penalty
        if pull is not None:
            strength = torch.as_tensor(pull.strength, dtype=like.dtype, device=like.device)
            strengths = strength.reshape(-1, 1).expand(len(like), 1)
            pull = Pull(pull.toward.to(like).expand_as(like)[rows], strengths[rows])
        linear = None if self.linear is None else self.linear.to(like).expand_as(like)[rows]
        if penalty is None:
            return Terms(pull, linear)
        index = torch.from_numpy(rows).to(like.device)
        return Terms(pull, linear, lambda u: penalty(like.index_copy(0, index, u))[index])

    def gradient_for(self, row: int, like: Tensor) -> Callable[[Tensor], Tensor] | None:
        """The gradient of one client's terms, as a function of its `[P]`; None without any."""
        if self.pull is None and self.linear is None and self.penalty is None:
            return None
        own = self.select(np.array([row]), like)
        curvature, offset = own.as_affine(0, like[:1])

        def gradient(u: Tensor) -> Tensor:
            total = torch.zeros_like(u) if offset is None else offset[0].clone()
            if curvature is not None:
                total.addcmul_(curvature, u)
            if own.penalty is not None:
                with torch.enable_grad():
                    leaf = u.detach()[None].requires_grad_()
                    total += torch.autograd.grad(own.penalty(leaf).sum(), leaf)[0][0]
            return total

        return gradient

    def as_affine(self, weight_decay: float, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """(c, o) such that weight decay, pull and linear term have the gradient c u + o.

        `like` is `[clients, P]`; c is `[clients]` and o broadcasts to `like`. None stands for zero.
        """
        curvature = like.new_full((len(like), 1), weight_decay) if weight_decay else None
        offset = None if self.linear is None else self.linear.to(like)
        if self.pull is not None:
            strength = torch.as_tensor(self.pull.strength, dtype=like.dtype, device=like.device)
            strength, toward = strength.reshape(-1, 1), self.pull.toward.to(like)
            curvature = strength if curvature is None else curvature + strength
            curvature = curvature.expand(len(like), 1)
            offset = (
                -strength * toward if offset is None else offset.addcmul(strength, toward, value=-1)
            )
        return None if curvature is None else curvature[:, 0], offset
