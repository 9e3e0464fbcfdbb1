"""Tokens under hardmax attention (Alcalde, Fantuzzi and Zuazua, arXiv 2407.01602).

    z_i <- z_i + alpha / (1 + alpha) (mean of z_j over C_i - z_i)

C_i holds the j that maximise <A z_i, z_j>. Tokens are `[..., n, d]`.
"""

import math

import torch
from torch import Tensor

from fedsim.core.errors import InputError

_SAME_LEADER = 1e-9


def layer(
    tokens: Tensor,
    alpha: float | Tensor,
    *,
    metric: Tensor | None = None,
    absent: Tensor | None = None,
    temperature: float = 0,
) -> Tensor:
    """One layer. `absent` marks padding; a temperature above 0 makes the hardmax a softmax."""
    scores = _scores(tokens, metric, absent, temperature or 1)
    scores = scores - scores.detach().amax(dim=-1, keepdim=True)
    if temperature:
        # Weights too small to count would be denormal numbers, on which a CPU is ten times slower.
        negligible = 2 * math.log(torch.finfo(scores.dtype).eps)
        attended = torch.threshold(scores, negligible, -math.inf).softmax(dim=-1) @ tokens
    else:
        chosen = (scores == 0).to(tokens.dtype)
        attended = chosen @ tokens / chosen.sum(dim=-1, keepdim=True)
    return tokens + alpha / (1 + alpha) * (attended - tokens)


def hardmax_dynamics(
    tokens: Tensor, alpha: float, layers: int, metric: Tensor | None = None
) -> Tensor:
    """The tokens `[n, d]` before and after each layer, `[layers + 1, n, d]`, in float64.

    `metric` is A, symmetric and positive definite; left out, the identity.
    """
    states = [torch.as_tensor(tokens, dtype=torch.float64)]
    if not 0 < alpha < math.inf or states[0].dim() != 2:
        raise InputError("The dynamics needs tokens of shape [n, d], and an alpha above 0.")
    metric = _checked(metric, states[0].shape[1])
    for _ in range(layers):
        states.append(layer(states[-1], alpha, metric=metric))
    return torch.stack(states)


def leaders(states: Tensor, metric: Tensor | None = None) -> dict[int, int]:
    """Each token that attends only to itself in one of `states`, and the first such layer.

    Equal tokens count as one, under the lowest number. So does a follower that has come within
    rounding of its leader.
    """
    metric = _checked(metric, states.shape[2])
    found: dict[int, int] = {}
    for depth, tokens in enumerate(states):
        scores = _scores(tokens, metric, None, 1)
        rows, columns = torch.nonzero(scores == scores.amax(dim=1, keepdim=True)).T
        followers = set(rows[(tokens[rows] != tokens[columns]).any(dim=1)].tolist())
        for token in sorted(set(range(len(tokens))) - followers):
            earlier = tokens[list(found)]
            if not ((earlier - tokens[token]).norm(dim=1) <= _SAME_LEADER).any():
                found[token] = depth
    return found


def _scores(
    tokens: Tensor, metric: Tensor | None, absent: Tensor | None, temperature: float
) -> Tensor:
    queries = tokens if metric is None else tokens @ metric
    scores = (queries / temperature) @ tokens.mT
    if absent is None:
        return scores
    return scores + torch.where(absent, -math.inf, 0).to(scores.dtype)[..., None, :]


def _checked(metric: Tensor | None, dimension: int) -> Tensor | None:
    if metric is None:
        return None
    metric = torch.as_tensor(metric, dtype=torch.float64)
    symmetric = metric.shape == (dimension, dimension) and torch.allclose(metric, metric.T)
    if not symmetric or torch.linalg.eigvalsh(metric)[0] <= 0:
        raise InputError(
            f"A must be a symmetric, positive definite {dimension}x{dimension} matrix."
        )
    return metric
