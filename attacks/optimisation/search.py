"""The one optimisation loop behind every attack."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedsim.data.samples import Samples

from ..cases.observation import Observation
from ..client.labels import infer_labels
from ..client.update_models import InterpolatedPath, MeanAdamStep, UpdateModel
from ..results import Diagnostics

_EXAMPLES = 64
_LBFGS_STEPS = 20
_MOST_CYCLES, _LEAST_GAIN = 12, 0.1


@dataclass(frozen=True)
class Guess:
    inputs: Tensor
    targets: Tensor
    loss: float = math.inf


Objective = Callable[[Tensor, Tensor, float], Tensor]
"""The loss of (inputs, targets), at this share of the way through the search."""
Render = Callable[[Tensor, float], Tensor]
"""The inputs that some variables stand for, at this share of the way."""


def step_decay(progress: float) -> float:
    """Cut the learning rate tenfold at 3/8, 5/8 and 7/8 of the search."""
    return 0.1 ** sum(progress >= eighths / 8 for eighths in (3, 5, 7))


def warm_cosine(progress: float) -> float:
    """A short warm-up, then half a cosine."""
    return min(1.0, 0.1 + 30 * progress) * (1 + math.cos(math.pi * progress)) / 2


def until_converged(
    cycle: Callable[[Guess], Guess], best: Guess, mismatch: Callable[[Guess], float]
) -> Guess:
    """Repeat `cycle` for as long as it takes a tenth off the mismatch."""
    least = mismatch(best)
    for _ in range(_MOST_CYCLES):
        found = cycle(best)
        left = mismatch(found)
        best = found if left < least else best
        if not left < (1 - _LEAST_GAIN) * least:
            break
        least = left
    return best


@dataclass
class Search:
    """An attack in progress. `best` is what to keep if it is cut short."""

    views: tuple[Observation, ...]
    """One for each round that is attacked."""
    known_targets: Tensor | None
    generator: torch.Generator
    public: Samples | None = None
    """The attacker's own samples, from the same distribution."""
    show_progress: Callable[[float], None] = lambda loss: None
    best: Guess | None = None
    diagnostics: Diagnostics = field(default_factory=lambda: Diagnostics())
    done: int = 0
    planned: int = 0

    @property
    def view(self) -> Observation:
        return self.views[-1]

    def update_model(self, view: Observation, points: int = 1) -> UpdateModel:
        if view.settings.optimizer == "sgd":
            return InterpolatedPath(view, points)
        if self.public is not None:
            return MeanAdamStep(view, self.public[:_EXAMPLES])
        guess = self.initial_guess(0.25)
        return MeanAdamStep(view, Samples(guess.inputs, guess.targets)[:_EXAMPLES])

    def expect(self, iterations: int) -> None:
        """Say that at least so many iterations are still to come."""
        self.planned = max(self.planned, self.done + iterations)

    def advance(self, loss: float) -> None:
        self.expect(1)
        self.done += 1
        self.show_progress(loss)

    def initial_guess(self, spread: float) -> Guess:
        """Noise around the data's mean, with the known or the inferred labels."""
        view, space = self.view, self.view.space
        inputs = space.mean_input(view.samples)
        inputs += spread * torch.randn(inputs.shape, generator=self.generator, dtype=inputs.dtype)
        space.clamp_(inputs)
        return Guess(inputs, self.targets(space.synthetic_inputs(_EXAMPLES, self.generator)))

    def targets(self, surrogate_inputs: Tensor) -> Tensor:
        view, spec = self.view, self.view.space.spec
        if self.known_targets is not None:
            return self.known_targets
        if spec.classes:
            return infer_labels(self.views, view.space.to_model(surrogate_inputs))
        return torch.randn(
            view.samples, spec.outputs, generator=self.generator, dtype=view.space.dtype
        )

    def minimise(
        self,
        objective: Objective,
        start: Guess,
        iterations: int,
        lr: float | None,
        schedule: Callable[[float], float] = lambda progress: 1.0,
        others: Iterable[tuple[Tensor, float]] = (),
        keep: bool = True,
        is_noisy: bool = False,
        render: Render | None = None,
    ) -> Guess:
        """Adam at `lr` times `schedule`, within the inputs' bounds; or without `lr`, L-BFGS.

        `others` are further variables, each with its rate. Returns the guess of least loss and,
        with `keep`, holds it as `best` on the way. If the objective `is_noisy`, the last guess
        counts as the best. With `render`, the start's inputs are the variables that it takes.
        """
        self.expect(iterations)
        inputs, targets = start.inputs.clone().requires_grad_(), start.targets.clone()
        free = self.known_targets is None and targets.is_floating_point()
        groups = [([inputs, targets.requires_grad_()] if free else [inputs], lr)]
        groups += [([variable], rate) for variable, rate in others]
        variables = [variable for group, _ in groups for variable in group]
        first = start.inputs if render is None else render(start.inputs, 0)
        least, done = Guess(first, start.targets), 0

        def evaluate() -> Tensor:
            nonlocal least, done
            shown = inputs if render is None else render(inputs, done / iterations)
            loss = objective(shown, targets, done / iterations)
            # A variable of a round that sits out gets no gradient, and Adam leaves it alone.
            gradients = torch.autograd.grad(loss, variables, allow_unused=True)
            for variable, gradient in zip(variables, gradients, strict=True):
                variable.grad = (
                    None if gradient is None else gradient.nan_to_num(0, 0, 0).contiguous()
                )
            if (value := loss.item()) < least.loss or is_noisy:
                least = Guess(shown.detach().clone(), targets.detach().clone(), value)
            if keep or self.best is None:
                self.best = least
            done += 1
            self.advance(value)
            return loss.detach()

        if lr is None:
            lbfgs = torch.optim.LBFGS(
                variables,
                max_iter=_LBFGS_STEPS,
                line_search_fn="strong_wolfe",
                tolerance_grad=0,
                tolerance_change=0,
            )
            while done < iterations:
                lbfgs.param_groups[0]["max_eval"] = min(_LBFGS_STEPS, iterations - done)
                lbfgs.step(evaluate)
            return least
        adam = torch.optim.Adam(
            [{"params": g, "lr": rate} for g, rate in groups], betas=(0.9, 0.99), eps=1e-12
        )
        while done < iterations:
            adam.param_groups[0]["lr"] = lr * schedule(done / iterations)
            evaluate()
            adam.step()
            if render is None:
                self.view.space.clamp_(inputs.data)
        return least
