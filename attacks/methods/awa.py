import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedsim.core.errors import InputError

from ..distances import inner, relative_squared
from ..layers import Layer, layers_of
from ..observation import Observation
from ..search import Guess, Search
from ..simulation import Replay
from .method import Method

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

    def ramp(self, layers: list[Layer]) -> Tensor:
        """Weights that rise with depth from 1 to q in each layer type. A lone layer gets q."""
        kinds = [_kind(layer.module) for layer in layers]
        weights = torch.ones(len(layers))
        for kind in set(kinds):
            places, top = [n for n, k in enumerate(kinds) if k == kind], getattr(self, kind)
            weights[places] = torch.linspace(top, 1, len(places)).flip(0)
        return weights

    def enhance(self, ramp: Tensor, found: list[Tensor], target: list[Tensor]) -> Tensor:
        """q_en for the layers that are among the worst both in mean and in variance."""
        worst = torch.ones(len(ramp), dtype=torch.bool)
        for statistic, share in ((torch.mean, self.p_mean), (_variance, self.p_var)):
            if not share:
                return ramp
            ours, theirs = (
                torch.stack([statistic(v.detach()) for v in side]) for side in (found, target)
            )
            # Under softmax the last layer's mean update is zero.
            floor = 1e-3 * torch.stack([statistic(v.abs()) for v in target]) + 1e-30
            errors = (ours - theirs).abs() / (theirs.abs() + floor)
            worst &= errors.argsort(descending=True).argsort() < math.ceil(share * len(ramp))
        return torch.where(worst, self.q_en, ramp)


class AWA(Method):
    """The approximate and weighted attack: replay, layer weights, and Bayesian tuning.

    It replays local training on the guess (one epoch of an interpolated path, if there were
    several epochs of several batches), and minimises sum_l q_l |D_l(x) - D_l|^2 over the layers.
    A Gaussian process with expected improvement chooses the weights, to minimise the unweighted
    distance that an attack leaves.

    Song, Wang and Zuazua, arXiv 2308.06822. No code is published, and these details were not
    checked against the paper's text. Its budget is --trials 50 --iterations 1000 --set
    trial_share=1.
    """

    iterations: PositiveInt = 500
    """Iterations of the final attack."""
    trials: NonNegativeInt = 8
    """Attacks run to tune the weights; 0 is unweighted replay."""
    trial_share: float = Field(0.2, gt=0, le=1)
    """A trial's iterations, as a share of the final attack's."""
    lr: PositiveFloat = 0.1
    """Adam's rate."""
    total_variation: NonNegativeFloat = 0.0
    """The weight of a prior that the paper does not have."""

    def unused_options(self) -> dict[str, str]:
        return {} if self.trials else {"trial_share": "there are no trials"}

    def planned_iterations(self, view: Observation) -> int:
        return self.iterations + self.trials * self._trial_iterations

    def caveats(self, view: Observation) -> list[str]:
        if view.settings.optimizer != "sgd":
            raise InputError("awa replays SGD, and this client used Adam. Use --method auto.")
        if view.defence is not None:
            return ["Replay matches the update's size, which clipping changes. Use auto."]
        return []

    def reconstruct(self, search: Search) -> Guess:
        start = search.initial_guess(0.25)
        weighting = self._tune(search, start) if self.trials else Weighting()
        search.diagnostics["layer_weights"] = vars(weighting)
        return self._attack(search, start, weighting, self.iterations, keep=True)

    @property
    def _trial_iterations(self) -> int:
        return max(1, round(self.trial_share * self.iterations))

    def _attack(
        self, search: Search, start: Guess, weighting: Weighting, iterations: int, keep: bool
    ) -> Guess:
        view, layers = search.view, layers_of(search.view)
        replay, ramp = Replay(view), weighting.ramp(layers)
        target = _by_layer(layers, replay.target)
        scale = sum(q * t @ t for q, t in zip(ramp, target, strict=True)) + 1e-30

        def objective(inputs: Tensor, targets: Tensor, _: float) -> Tensor:
            found = _by_layer(layers, replay(inputs, targets))
            errors = [ours - theirs for ours, theirs in zip(found, target, strict=True)]
            squares = torch.stack([inner([error], [error]) for error in errors])
            distance = weighting.enhance(ramp, found, target).to(squares) @ squares / scale
            return distance + self.total_variation * view.space.total_variation(inputs)

        return search.minimise(objective, start, iterations, self.lr, keep=keep)

    def _tune(self, search: Search, start: Guess) -> Weighting:
        import optuna

        replay, least = Replay(search.view), math.inf

        def distance_left(trial: Any) -> float:
            nonlocal least
            weights = {
                q: trial.suggest_float(q, 1, 1000, log=True)
                for q in ("q_cv", "q_bn", "q_fc", "q_en")
            }
            weights |= {p: trial.suggest_float(p, 0, 0.5) for p in ("p_mean", "p_var")}
            found = self._attack(
                search, start, Weighting(**weights), self._trial_iterations, keep=False
            )
            left = relative_squared(replay(found.inputs, found.targets), replay.target).item()
            if left < least:
                least, search.best = left, found
            return math.log(left + 1e-30)

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):  # that the sampler is experimental
            initial = max(3, round(_INITIAL_TRIALS * self.trials))
            seed = search.generator.initial_seed() % 2**32
            study = optuna.create_study(
                sampler=optuna.samplers.GPSampler(seed=seed, n_startup_trials=initial)
            )
            study.enqueue_trial(vars(Weighting()))
            study.optimize(distance_left, self.trials)
        return Weighting(**study.best_params)


def _kind(module: nn.Module) -> str:
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "q_cv"
    return "q_bn" if "Norm" in type(module).__name__ else "q_fc"


def _variance(values: Tensor) -> Tensor:
    return values.var(correction=0)


def _by_layer(layers: list[Layer], tensors: list[Tensor]) -> list[Tensor]:
    return [torch.cat([tensors[p].flatten() for p in layer.parts.values()]) for layer in layers]
