"""Matching updates by whitened angles, with soft gates and a colour-aware prior.

    minimise sum_l q_l sqrt(1 - cos(W_l u_l(x), W_l g_l)) + prior TV(x)

u is a model of the client's update, g is the update's mean gradient less the strategy's known
terms, and W_l whitens layer l's inputs. The square root gives the prior less say as the match
improves, and more when the update is noisy. BatchNorm's running statistics are matched too. Of
several rounds, each iteration takes the next.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean

import torch
from torch import Tensor

from ..cases.observation import Observation
from ..client.norm_statistics import NormStatistics
from ..client.simulation import ReplayedTraining
from ..client.soft_gates import SoftGates
from .distances import relative_squared
from .layer_weights import Weighting
from .search import Guess, Search, until_converged, warm_cosine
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


class _Round:
    def __init__(self, search: Search, view: Observation, points: int) -> None:
        self.view, self.update_model = view, search.update_model(view, points)
        self.directions = input_directions(view, search.generator)
        self.statistics = NormStatistics(view)

    def mismatch(self, guess: Guess) -> float:
        """The product of the plain distance and the whitened one."""
        update = self.update_model(guess.inputs, guess.targets, None)
        criteria = (WhitenedCosine(self.view, self.directions, strength) for strength in (0, 1))
        return math.prod(criterion(update).item() for criterion in criteria)


class Matching:
    """`points` is the number of gradients along the client's path that an iteration takes."""

    def __init__(self, search: Search, iterations: int, prior: float, points: int = 1) -> None:
        self._search, self._iterations, self._prior = search, iterations, prior
        self._rounds = [_Round(search, view, points) for view in search.views]
        self.weighting = Weighting()
        self.rate_factor = 1.0

    def mismatch(self, guess: Guess) -> float:
        return fmean(round.mismatch(guess) for round in self._rounds)

    def reconstruct(self, converge: bool) -> Guess:
        """Three variants each get a short start, and the one that matches best goes on.

        Two gentler stages are each kept if they match better still.
        """
        search, total = self._search, self._iterations
        search.expect(total + _replay_iterations(search, total))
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

    def try_out(self, start: Guess, keep: bool) -> Guess:
        """One stage alone."""
        return self._refine(_STARTS[1], start, self._iterations, keep)

    def _fine_tune(self, best: Guess, iterations: int) -> Guess:
        self._search.expect(len(_FINE_TUNINGS) * iterations)
        for variant in _FINE_TUNINGS:
            self._search.best = best
            tuned = self._refine(variant, self._relabelled(best), iterations, False)
            best = min(best, tuned, key=self.mismatch)
        return best

    def _refine(self, variant: _Variant, start: Guess, iterations: int, keep: bool) -> Guess:
        search, prior = self._search, self._prior * variant.prior_share
        terms = cycle([self._term(round, variant) for round in self._rounds])

        def objective(inputs: Tensor, targets: Tensor, _: float) -> Tensor:
            return next(terms)(inputs, targets) + prior * search.view.space.colour_tv(inputs)

        return search.minimise(
            objective,
            start,
            iterations,
            variant.lr * self.rate_factor,
            warm_cosine,
            [variable for round in self._rounds for variable in round.update_model.variables],
            keep=keep,
            is_noisy=len(self._rounds) > 1,
        )

    def _term(self, round: _Round, variant: _Variant) -> Callable[[Tensor, Tensor], Tensor]:
        distance = WhitenedCosine(round.view, round.directions, variant.whitening, self.weighting)

        def term(inputs: Tensor, targets: Tensor) -> Tensor:
            gates = None if variant.gate_width is None else SoftGates(variant.gate_width)
            with round.statistics.recording():
                update = round.update_model(inputs, targets, gates)
            priors = round.statistics.distance(inputs) + round.update_model.penalty()
            return distance(update) + priors

        return term

    def _relabelled(self, guess: Guess) -> Guess:
        """Infer the labels again, and give the new ones to the images whose own are not wanted."""
        search = self._search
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


def _finish_by_replay(search: Search, best: Guess, budget: int) -> Guess:
    """Where the client had one batch, replay it exactly; keep that if it is far closer."""
    if not (iterations := _replay_iterations(search, budget)):
        return best
    replay = ReplayedTraining(search.view)

    def residual(inputs: Tensor, targets: Tensor, _: float = 0) -> Tensor:
        return relative_squared(replay(inputs, targets), replay.target)

    search.best = best
    found = search.minimise(residual, best, iterations, _REPLAY_RATE, warm_cosine, keep=False)
    return found if _REPLAY_GAIN * found.loss < residual(best.inputs, best.targets) else best


def _replay_iterations(search: Search, budget: int) -> int:
    view = search.view
    is_repeatable = view.samples <= view.batch_size and not (view.defence or view.dropout)
    if not is_repeatable or view.settings.optimizer != "sgd":
        return 0
    # An iteration replays every step, so a long path gets fewer.
    return int(_REPLAY_SHARE * budget * min(1, 2 / view.steps))
