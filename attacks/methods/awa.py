import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.core.errors import InputError

from ..assignment import nearest
from ..distances import inner, relative_squared
from ..layer_weights import Weighting, tune
from ..layers import AttackedLayer, layers_of
from ..observation import Observation
from ..search import Guess, Search
from ..simulation import ReplayedTraining
from .method import Method


class AWA(Method):
    """The approximate and weighted attack: replay, layer weights, and Bayesian tuning.

    It replays local training on the guess (one epoch of an interpolated path, if there were
    several epochs of several batches), and minimises sum_l q_l |D_l(x) - D_l|^2 over the layers.
    A Gaussian process with expected improvement chooses the weights.

    Song, Wang and Zuazua, arXiv 2308.06822. No code is published, and these details were not
    checked against the paper's text. It tunes for the unweighted distance that an attack leaves,
    which says little of the images. By default the tuning here minimises the true error of a
    rehearsal: an attack on a simulated client with synthetic inputs. The paper's setting is
    --trials 50 --iterations 1000 --set trial_share=1 --set criterion=distance.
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
    """The weight of a prior that the paper does not have. 0.08 gives it that of its rivals."""
    criterion: Literal["rehearsal", "distance"] = "rehearsal"
    """What the tuning minimises: the error on a simulated client, or the paper's distance."""

    def unused_options(self) -> dict[str, str]:
        return (
            {}
            if self.trials
            else dict.fromkeys(("trial_share", "criterion"), "there are no trials")
        )

    def caveats(self, view: Observation) -> list[str]:
        if view.settings.optimizer != "sgd":
            raise InputError("awa replays SGD, and this client used Adam. Use --method auto.")
        if view.clients > 1:
            raise InputError("awa replays one client's training, not a sum. Use --method auto.")
        if view.defence is not None:
            return ["Replay matches the update's size, which clipping changes. Use auto."]
        return []

    def reconstruct(self, search: Search) -> Guess:
        short, weighting = max(1, round(self.trial_share * self.iterations)), Weighting()
        search.expect(self.iterations + (self.trials + bool(self.trials)) * short)
        start = search.initial_guess(0.25)
        if self.trials:
            self.attack(search, start, weighting, short, keep=True)  # what a stop would leave
            cost = self.cost(search, start, short)
            weighting = tune(cost, self.trials, search.generator.initial_seed())
        search.diagnostics["layer_weights"] = vars(weighting)
        return self.attack(search, start, weighting, self.iterations, keep=True)

    def attack(
        self, search: Search, start: Guess, weighting: Weighting, iterations: int, keep: bool
    ) -> Guess:
        view, layers = search.view, layers_of(search.view)
        replay, ramp = ReplayedTraining(view), weighting.ramp(layers).to(view.start)
        target = _by_layer(layers, replay.target)
        scale = sum(q * t @ t for q, t in zip(ramp, target, strict=True)) + 1e-30

        def objective(inputs: Tensor, targets: Tensor, _: float) -> Tensor:
            found = _by_layer(layers, replay(inputs, targets))
            errors = [ours - theirs for ours, theirs in zip(found, target, strict=True)]
            squares = torch.stack([inner([error], [error]) for error in errors])
            distance = weighting.enhance(ramp, found, target) @ squares / scale
            return distance + self.total_variation * view.space.total_variation(inputs)

        return search.minimise(objective, start, iterations, self.lr, keep=keep)

    def cost(self, search: Search, start: Guess, iterations: int) -> Callable[[Weighting], float]:
        """What the tuning minimises, after an attack of so many iterations."""
        view, replay = search.view, ReplayedTraining(search.view)

        def distance(weighting: Weighting) -> float:
            found = self.attack(search, start, weighting, iterations, keep=False)
            return _log(relative_squared(replay(found.inputs, found.targets), replay.target))

        if self.criterion == "distance":
            return distance
        known = view.space.synthetic_inputs(view.samples, search.generator)
        moved = view.model.layout.parameters.join(replay(known, start.targets)).detach()
        simulated = replace(view, end=view.start + moved / replay.share)
        rehearsal = Search(simulated, start.targets, search.generator, search.advance)

        def error(weighting: Weighting) -> float:
            found = self.attack(rehearsal, start, weighting, iterations, keep=False).inputs
            return _log((found[nearest(known, found)] - known).square().mean())

        return error


def _log(distance: Tensor) -> float:
    return math.log(distance.item() + 1e-30)


def _by_layer(layers: list[AttackedLayer], tensors: list[Tensor]) -> list[Tensor]:
    return [torch.cat([tensors[p].flatten() for p in layer.parts.values()]) for layer in layers]
