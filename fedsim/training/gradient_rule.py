"""A strategy's rule that replaces the gradient of each local step."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers


class LocalStep:
    """One optimiser step of some of a cohort's clients, each on its own batch."""

    def __init__(self, rows: Tensor, parameters: Tensor, gradient: Callable[[Tensor], Tensor]):
        self.rows = rows
        """Their places in the cohort, ascending. Index any tensor with a row a client by these."""
        self.parameters = parameters
        """Where they are, `[len(rows), P]`. Here P counts kept and frozen parameters too."""
        self._gradient = gradient

    def gradient(self, at: Tensor | None = None) -> Tensor:
        """The gradient of each client's loss on this step's batch, at `parameters` or elsewhere.

        Weight decay and the other terms are not in it: they are added to the rule's result.
        Every evaluation has the same dropout masks, and only the first updates the buffers.
        """
        like = self.parameters
        return self._gradient(like if at is None else at.detach().to(like).expand_as(like))


Rule = Callable[[LocalStep], Tensor]
Differentiate = Callable[[Tensor, bool], Tensor]
"""From `[clients, P]`, and whether it is the step's first evaluation, to the batches' gradients."""


def apply_rule(
    rule: Rule, rows: Integers, parameters: Tensor, differentiate: Differentiate
) -> tuple[Tensor, int]:
    """The rule's gradients in the order of `rows`, and its evaluations beyond the first."""
    order, evaluations = np.argsort(rows), 0
    is_sorted = bool((order[1:] > order[:-1]).all())
    back = np.argsort(order)

    def gradient(at: Tensor) -> Tensor:
        nonlocal evaluations
        evaluations += 1
        found = differentiate(at if is_sorted else at[back], evaluations == 1)
        return found if is_sorted else found[order]

    shown = parameters if is_sorted else parameters[order]
    version = shown._version
    result = rule(LocalStep(torch.from_numpy(rows[order]), shown, gradient))
    if shown._version != version:
        raise ValueError("the rule changed step.parameters in place. Work on a copy")
    if not isinstance(result, Tensor) or result.shape != parameters.shape:
        raise ValueError(
            f"the rule must return a tensor like step.parameters, {list(parameters.shape)}. Index "
            "whatever has a row for each client by step.rows"
        )
    result = result.detach().to(parameters)
    return result if is_sorted else result[back], max(evaluations - 1, 0)
