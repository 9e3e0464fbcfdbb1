import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from torch import Tensor

from fedsim.core.errors import InputError

from ..cases.observation import Observation
from ..client.layers import AttackedLayer, layers_of
from ..client.simulation import ReplayedTraining, trained_on
from ..optimisation.assignment import nearest
from ..optimisation.distances import inner, relative_squared
from ..optimisation.layer_weights import Weighting, tune
from ..optimisation.matching import Matching
from ..optimisation.search import Guess, Search
from .method import Method, left_to_chance

_RATE = 0.1
_PLAIN = {"iterations": 500, "trials": 8, "total_variation": 0.0}


class AWA(Method):
    """The approximate and weighted attack: an interpolated path, and weights for the layers.

    The client's path is taken to run straight from the model sent to the model returned. The
    gradients at learnt points on it give the update u(x) of a guess, and with W_l whitening,

        minimise sum_l q_l sqrt(1 - cos(W_l u_l(x), W_l g_l)) + total_variation TV(x)

    With `trials`, a Gaussian process with expected improvement chooses the weights q.

    Song, Wang and Zuazua, arXiv 2308.06822. No code is published, and these details were not
    checked against the paper's text. The learnt points, the distance and the prior are ours. The
    paper's setting is --set plain=true --trials 50 --iterations 1000 --set trial_share=1
    --set criterion=distance.
    """

    iterations: PositiveInt = 800
    """Iterations of the final attack."""
    trials: NonNegativeInt = 0
    """Attacks run to tune the weights."""
    trial_share: float = Field(0.2, gt=0, le=1)
    """A trial's iterations, as a share of the final attack's."""
    lr: PositiveFloat = _RATE
    """Adam's highest rate."""
    total_variation: NonNegativeFloat = 0.15
    """The weight of the prior."""
    criterion: Literal["rehearsal", "distance"] = "rehearsal"
    """What the tuning minimises: the error on a simulated client, or the paper's distance."""
    plain: bool = False
    """As in the paper: replay one epoch of SGD, and minimise sum_l q_l |D_l(x) - D_l|^2 at a
    constant rate. The defaults are then 500 iterations, 8 trials and no prior."""

    combines_rounds: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_plain_setting(cls, given: Any) -> Any:
        return _PLAIN | given if isinstance(given, dict) and given.get("plain") else given

    def unused_options(self) -> dict[str, str]:
        idle = () if self.trials else ("trial_share", "criterion")
        return dict.fromkeys(idle, "there are no trials")

    def unmodelled(self, view: Observation) -> list[str]:
        if not self.plain:
            return left_to_chance(view)
        if view.settings.optimizer != "sgd" or view.clients > 1:
            raise InputError("plain: it replays one client's SGD, not Adam or a sum. Leave it out.")
        clipped = "Replay matches the update's size, which clipping changes. Leave `plain` out."
        return super().unmodelled(view) + [clipped] * (view.defence is not None)

    def reconstruct(self, search: Search) -> Guess:
        if self.plain and len(search.views) > 1:
            raise InputError("plain: it replays one round. Leave it out, or give --round.")
        short, weighting = max(1, round(self.trial_share * self.iterations)), Weighting()
        search.expect(self.iterations + (self.trials + bool(self.trials)) * short)
        start = search.initial_guess(0.25 if self.plain else 0.02)
        if self.trials:
            self._trial(search, start, weighting, short, keep=True)  # what a stop would leave
            cost = self._cost(search, start, short)
            weighting = tune(cost, self.trials, search.generator.initial_seed())
        search.diagnostics["layer_weights"] = vars(weighting)
        if self.plain:
            return self._replay(search, start, weighting, self.iterations, keep=True)
        return self._matching(search, weighting, self.iterations).reconstruct(converge=False)

    def _matching(self, search: Search, weighting: Weighting, iterations: int) -> Matching:
        matching = Matching(search, iterations, self.total_variation, points_along(search.view))
        matching.weighting, matching.rate_factor = weighting, self.lr / _RATE
        return matching

    def _trial(
        self, search: Search, start: Guess, weighting: Weighting, iterations: int, keep: bool
    ) -> Guess:
        if self.plain:
            return self._replay(search, start, weighting, iterations, keep)
        return self._matching(search, weighting, iterations).try_out(start, keep)

    def _replay(
        self, search: Search, start: Guess, weighting: Weighting, iterations: int, keep: bool
    ) -> Guess:
        view, layers = search.view, layers_of(search.view)
        replay, ramp = ReplayedTraining(view), weighting.ramp(layers).to(view.start)
        target = _by_layer(layers, replay.target)
        scale = ramp @ torch.stack([inner(own, own) for own in target]) + 1e-30

        def objective(inputs: Tensor, targets: Tensor, _: float) -> Tensor:
            update = replay(inputs, targets)
            errors = [ours - theirs for ours, theirs in zip(update, replay.target, strict=True)]
            squares = torch.stack([inner(own, own) for own in _by_layer(layers, errors)])
            distance = weighting.enhance(ramp, _by_layer(layers, update), target) @ squares / scale
            return distance + self.total_variation * view.space.total_variation(inputs)

        return search.minimise(objective, start, iterations, self.lr, keep=keep)

    def _cost(self, search: Search, start: Guess, iterations: int) -> Callable[[Weighting], float]:
        """What the tuning minimises, after an attack of so many iterations."""
        view = search.view

        def distance(weighting: Weighting) -> float:
            found = self._trial(search, start, weighting, iterations, keep=False)
            update = trained_on(view, found.inputs, found.targets).update
            return _log(relative_squared([update], [view.update]))

        if self.criterion == "distance":
            return distance
        known = view.space.synthetic_inputs(view.samples, search.generator)
        simulated = (trained_on(view, known, start.targets),)
        rehearsal = replace(search, views=simulated, known_targets=start.targets, diagnostics={})
        rehearsal.show_progress = search.advance

        def error(weighting: Weighting) -> float:
            found = self._trial(rehearsal, start, weighting, iterations, keep=False).inputs
            return _log((found[nearest(known, found)] - known).square().mean())

        return error


def points_along(view: Observation) -> int:
    """One gradient stands for one epoch well, and for several badly."""
    return 2 if view.steps > view.steps_per_epoch else 1


def _log(distance: Tensor) -> float:
    return math.log(distance.item() + 1e-30)


def _by_layer(layers: list[AttackedLayer], tensors: list[Tensor]) -> list[list[Tensor]]:
    return [[tensors[place] for place in layer.parts.values()] for layer in layers]
