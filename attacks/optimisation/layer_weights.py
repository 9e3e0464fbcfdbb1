"""The layer weights of the approximate and weighted attack, and their Bayesian tuning."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..client.layers import AttackedLayer

_INITIAL_TRIALS = 12 / 50


@dataclass(frozen=True)
class Weighting:
    """The defaults are the unweighted distance."""

    q_cv: float = 1
    q_bn: float = 1
    q_fc: float = 1
    q_en: float = 1
    p_mean: float = 0
    p_var: float = 0

    def ramp(self, layers: list[AttackedLayer]) -> Tensor:
        """Weights that rise with depth from 1 to q in each layer type. A lone layer gets q."""
        kinds = [_kind(layer.module) for layer in layers]
        weights = torch.ones(len(layers))
        for kind in set(kinds):
            places, top = [n for n, k in enumerate(kinds) if k == kind], getattr(self, kind)
            weights[places] = torch.linspace(top, 1, len(places)).flip(0)
        return weights

    def enhance(
        self,
        ramp: Tensor,
        found: list[list[Tensor]],
        target: list[list[Tensor]],
        up_to_scale: bool = False,
    ) -> Tensor:
        """q_en for the layers that are among the worst both in mean and in variance.

        `found` and `target` have each layer's tensors.
        """
        if not (self.p_mean and self.p_var):
            return ramp
        sides = [[_joined(parts, up_to_scale) for parts in side] for side in (found, target)]
        worst = torch.ones_like(ramp, dtype=torch.bool)
        for statistic, share in ((torch.mean, self.p_mean), (_variance, self.p_var)):
            ours, theirs = (torch.stack([statistic(v) for v in side]) for side in sides)
            # Under softmax the last layer's mean update is zero.
            floor = 1e-3 * torch.stack([statistic(v.abs()) for v in sides[1]]) + 1e-30
            errors = (ours - theirs).abs() / (theirs.abs() + floor)
            worst &= errors.argsort(descending=True).argsort() < math.ceil(share * len(ramp))
        return torch.where(worst, self.q_en, ramp)


def tune(cost: Callable[[Weighting], float], trials: int, seed: int) -> Weighting:
    """Minimise `cost` with a Gaussian process and expected improvement, from equal weights."""
    import optuna

    device = torch.get_default_device()

    def objective(trial: Any) -> float:
        weights = {
            q: trial.suggest_float(q, 1, 1000, log=True) for q in ("q_cv", "q_bn", "q_fc", "q_en")
        }
        shares = {p: trial.suggest_float(p, 0, 0.5) for p in ("p_mean", "p_var")}
        with device:
            return cost(Weighting(**weights, **shares))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # The sampler warns that it is experimental, and its own tensors must stay on the CPU.
    with warnings.catch_warnings(action="ignore"), torch.device("cpu"):
        initial = max(3, round(_INITIAL_TRIALS * trials))
        study = optuna.create_study(
            sampler=optuna.samplers.GPSampler(seed=seed % 2**32, n_startup_trials=initial)
        )
        study.enqueue_trial(vars(Weighting()))
        study.optimize(objective, trials)
    return Weighting(**study.best_params)


def _kind(module: nn.Module) -> str:
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "q_cv"
    return "q_bn" if "Norm" in type(module).__name__ else "q_fc"


def _joined(parts: list[Tensor], as_unit: bool) -> Tensor:
    values = torch.cat([part.detach().flatten() for part in parts])
    return nn.functional.normalize(values, dim=0, eps=1e-30) if as_unit else values


def _variance(values: Tensor) -> Tensor:
    return values.var(correction=0)
