import math
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from ..distances import relative_squared
from ..norm_statistics import NormStatistics
from ..observation import Observation
from ..search import Guess, Search
from ..simulation import Replay, gradient_at, weights_along
from ..soft_gates import SoftGates
from ..whitening import WhitenedCosine, input_directions
from .method import Method


@dataclass(frozen=True)
class _Variant:
    whitening: float
    gate_width: float | None
    lr: float = 0.1
    prior_share: float = 1.0


_STARTS = (_Variant(0.3, 0.5), _Variant(1, 0.5), _Variant(1, None))
_START_SHARE = 0.08
_FINE_TUNINGS = (
    _Variant(1, 0.3, lr=0.03, prior_share=0.5),
    _Variant(1, None, lr=0.015, prior_share=0.3),
)
_FINE_TUNING_SHARE = 0.28
_REPLAY_SHARE, _REPLAY_RATE, _REPLAY_GAIN = 0.4, 0.05, 100


class Auto(Method):
    """The strongest combination here: whitened angles, soft gates and a colour-aware prior.

        minimise sum_l q_l sqrt(1 - cos(W_l grad_l f(w0 + a D; x), W_l g_l)) + prior TV(x)

    The gradient is taken at the middle of the client's path, g is the update's mean gradient less
    the strategy's known terms, and W_l whitens layer l's inputs. The square root gives the prior
    less say as the match improves, and more when the update is noisy. BatchNorm's running
    statistics are matched too.

    Three variants each get a short start. The one that matches the update best goes on, with the
    labels inferred again from its reconstruction, and two gentler stages are each kept if they
    match better still. Where the client had one batch, exact replay finishes, and is kept if it
    matches a hundred times better.
    """

    iterations: PositiveInt = 800
    """Evaluations of the matching loss, the short starts included. Replay may add 40%."""
    prior: NonNegativeFloat = 0.15
    """The weight of the total variation."""

    def planned_iterations(self, view: Observation) -> int:
        return self.iterations + self._replay_iterations(view)

    def caveats(self, view: Observation) -> list[str]:
        if view.settings.optimizer != "sgd":
            return ["Adam is not replayed. Its update is matched as the gradient's softened signs."]
        return []

    def reconstruct(self, search: Search) -> Guess:
        view = search.view
        directions = input_directions(view, search.generator)
        weights = weights_along(view, view.middle)
        statistics = NormStatistics(view)
        criteria = [WhitenedCosine(view, directions, strength) for strength in (0, 1)]

        def refine(variant: _Variant, start: Guess, iterations: int, keep: bool) -> Guess:
            distance = WhitenedCosine(view, directions, variant.whitening)
            prior = self.prior * variant.prior_share

            def objective(inputs: Tensor, targets: Tensor, _: float) -> Tensor:
                with statistics.recording():
                    gradients = _simulate(view, weights, inputs, targets, variant.gate_width)
                priors = statistics.distance(inputs) + prior * view.space.colour_tv(inputs)
                return distance(gradients) + priors

            return search.minimise(objective, start, iterations, variant.lr, _schedule, keep=keep)

        def mismatch(guess: Guess) -> float:
            gradients = _simulate(view, weights, guess.inputs, guess.targets, None)
            return math.prod(criterion(gradients).item() for criterion in criteria)

        short, last = (int(share * self.iterations) for share in (_START_SHARE, _FINE_TUNING_SHARE))
        starts: dict[_Variant, Guess] = {}
        for variant in _STARTS:
            starts[variant] = refine(variant, search.initial_guess(0.02), short, keep=not starts)
        winner = min(starts, key=lambda variant: mismatch(starts[variant]))
        search.diagnostics["chosen"] = vars(winner)
        middle = self.iterations - short * len(_STARTS) - last * len(_FINE_TUNINGS)
        best = refine(winner, _relabelled(search, starts[winner]), middle, keep=True)
        for variant in _FINE_TUNINGS:
            tuned = refine(variant, _relabelled(search, best), last, keep=True)
            best = min(best, tuned, key=mismatch)
        return self._finish_by_replay(search, best)

    def _replay_iterations(self, view: Observation) -> int:
        if view.steps_per_epoch > 1 or view.defence or view.settings.optimizer != "sgd":
            return 0
        # An iteration replays every step, so a long path gets fewer.
        return int(_REPLAY_SHARE * self.iterations * min(1, 2 / view.steps))

    def _finish_by_replay(self, search: Search, best: Guess) -> Guess:
        view = search.view
        if not (iterations := self._replay_iterations(view)):
            return best
        replay = Replay(view)

        def residual(inputs: Tensor, targets: Tensor, _: float = 0) -> Tensor:
            return relative_squared(replay(inputs, targets), replay.target)

        search.best = best
        found = search.minimise(residual, best, iterations, _REPLAY_RATE, _schedule, keep=False)
        return found if _REPLAY_GAIN * found.loss < residual(best.inputs, best.targets) else best


def _schedule(progress: float) -> float:
    """A short warm-up, then half a cosine."""
    return min(1.0, 0.1 + 30 * progress) * (1 + math.cos(math.pi * progress)) / 2


def _simulate(
    view: Observation, weights: list[Tensor], inputs: Tensor, targets: Tensor, width: float | None
) -> list[Tensor]:
    """The update that the client's optimiser would make from the guess, up to its scale."""
    gradients = gradient_at(
        view, weights, inputs, targets, None if width is None else SoftGates(width)
    )
    if view.settings.optimizer != "sgd":
        return [g / (g.abs() + 0.3 * g.detach().abs().mean() + 1e-20) for g in gradients]
    return gradients


def _relabelled(search: Search, guess: Guess) -> Guess:
    """Infer the labels again, and give the new ones to the images whose own are not wanted."""
    if search.known_targets is not None or not search.view.space.spec.classes:
        return guess
    wanted, labels = search.targets(guess.inputs).tolist(), guess.targets.tolist()
    spare = []
    for place, label in enumerate(labels):
        if label in wanted:
            wanted.remove(label)
        else:
            spare.append(place)
    for place, label in zip(spare, wanted, strict=True):
        labels[place] = label
    return Guess(guess.inputs, torch.tensor(labels))
