"""Gradient matching by whitened angles, with soft gates and a colour-aware prior.

    minimise sum_l q_l sqrt(1 - cos(W_l grad_l f(w0 + a D; x), W_l g_l)) + prior TV(x)

The gradient is taken at the middle of the client's path, g is the update's mean gradient less the
strategy's known terms, and W_l whitens layer l's inputs. The square root gives the prior less say
as the match improves, and more when the update is noisy. BatchNorm's running statistics are matched
too.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .distances import relative_squared
from .norm_statistics import NormStatistics
from .observation import Observation
from .search import Guess, Search, until_converged, warm_cosine
from .simulation import ReplayedTraining, gradient_at, weights_along
from .soft_gates import SoftGates
from .whitening import WhitenedCosine, input_directions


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


class Matching:
    def __init__(self, search: Search, iterations: int, prior: float) -> None:
        self._search, self._iterations, self._prior = search, iterations, prior
        self._view = view = search.view
        self._directions = input_directions(view, search.generator)
        self._weights = weights_along(view, view.middle)
        self._statistics = NormStatistics(view)
        self._criteria = [WhitenedCosine(view, self._directions, strength) for strength in (0, 1)]

    def mismatch(self, guess: Guess) -> float:
        """The product of the plain distance and the whitened one."""
        gradients = self._simulate(guess.inputs, guess.targets, None)
        return math.prod(criterion(gradients).item() for criterion in self._criteria)

    def reconstruct(self, converge: bool) -> Guess:
        """Three variants each get a short start, and the one that matches best goes on.

        Two gentler stages are each kept if they match better still.
        """
        search, total = self._search, self._iterations
        search.expect(total + _replay_iterations(self._view, total))
        short, last = (int(share * total) for share in (_START_SHARE, _FINE_TUNING_SHARE))
        starts: dict[_Variant, Guess] = {}
        for variant in _STARTS:
            keep = not starts
            starts[variant] = self._refine(variant, search.initial_guess(0.02), short, keep)
        winner = min(starts, key=lambda variant: self.mismatch(starts[variant]))
        search.diagnostics["chosen"] = vars(winner)
        middle = total - short * len(_STARTS) - last * len(_FINE_TUNINGS)
        best = self._refine(winner, self._relabelled(starts[winner]), middle, True)
        best = self._fine_tune(best, last)
        if converge:
            best = until_converged(lambda guess: self._fine_tune(guess, last), best, self.mismatch)
        return _finish_by_replay(search, best, total)

    def _fine_tune(self, best: Guess, iterations: int) -> Guess:
        self._search.expect(len(_FINE_TUNINGS) * iterations)
        for variant in _FINE_TUNINGS:
            self._search.best = best
            tuned = self._refine(variant, self._relabelled(best), iterations, False)
            best = min(best, tuned, key=self.mismatch)
        return best

    def _refine(self, variant: _Variant, start: Guess, iterations: int, keep: bool) -> Guess:
        distance = WhitenedCosine(self._view, self._directions, variant.whitening)
        prior, statistics = self._prior * variant.prior_share, self._statistics

        def objective(inputs: Tensor, targets: Tensor, _: float) -> Tensor:
            with statistics.recording():
                gradients = self._simulate(inputs, targets, variant.gate_width)
            priors = statistics.distance(inputs) + prior * self._view.space.colour_tv(inputs)
            return distance(gradients) + priors

        return self._search.minimise(
            objective, start, iterations, variant.lr, warm_cosine, keep=keep
        )

    def _simulate(self, inputs: Tensor, targets: Tensor, width: float | None) -> list[Tensor]:
        """The update that the client's optimiser would make from the guess, up to its scale."""
        gates = None if width is None else SoftGates(width)
        gradients = gradient_at(self._view, self._weights, inputs, targets, gates)
        if self._view.settings.optimizer != "sgd":
            return [g / (g.abs() + 0.3 * g.detach().abs().mean() + 1e-20) for g in gradients]
        return gradients

    def _relabelled(self, guess: Guess) -> Guess:
        """Infer the labels again, and give the new ones to the images whose own are not wanted."""
        search = self._search
        if search.known_targets is not None or not self._view.space.spec.classes:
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


def _finish_by_replay(search: Search, best: Guess, budget: int) -> Guess:
    """Where the client had one batch, replay it exactly; keep that if it is far closer."""
    if not (iterations := _replay_iterations(search.view, budget)):
        return best
    replay = ReplayedTraining(search.view)

    def residual(inputs: Tensor, targets: Tensor, _: float = 0) -> Tensor:
        return relative_squared(replay(inputs, targets), replay.target)

    search.best = best
    found = search.minimise(residual, best, iterations, _REPLAY_RATE, warm_cosine, keep=False)
    return found if _REPLAY_GAIN * found.loss < residual(best.inputs, best.targets) else best


def _replay_iterations(view: Observation, budget: int) -> int:
    if view.samples > view.batch_size or view.defence or view.settings.optimizer != "sgd":
        return 0
    # An iteration replays every step, so a long path gets fewer.
    return int(_REPLAY_SHARE * budget * min(1, 2 / view.steps))
