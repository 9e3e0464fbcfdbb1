"""The one driver of local training. It owns the epochs, the stopping tests and the counts of work.

A back end only supplies an `Executor`, which does the arithmetic.
"""

from abc import ABC, abstractmethod
from itertools import count

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.training.local_run import LocalProblem, LocalRun

Norms = NDArray[np.float64]


class Executor(ABC):
    """A back end at work on one problem. It holds the clients' weights and optimisers.

    `rows` are positions in the run's arrays. They are always a slice of those last retained.
    """

    def retain(self, rows: Integers) -> None:  # noqa: B027
        """Only these clients go on, and in this order. The last call names none."""

    @abstractmethod
    def epoch(self, rows: Integers, epoch: int) -> None:
        """Take the steps of this epoch, and add their losses to `run.work`."""

    @abstractmethod
    def gradient_norms(self, rows: Integers, keeps: bool) -> Norms:
        """The norm of the objective's gradient on all of each client's data, in evaluation mode."""

    @abstractmethod
    def step_along_gradient(self, rows: Integers) -> None:
        """Take one step along the gradient that `gradient_norms` was told to keep."""

    @abstractmethod
    def parameters(self, rows: Integers) -> Tensor:
        """A copy of these clients' parameters, `[rows, P]`."""


def drive(
    executor: Executor,
    run: LocalRun,
    problem: LocalProblem,
    rows: Integers,
    test_gives_step: NDArray[np.bool_],
) -> None:
    """Train these clients until each has taken its steps, or has passed its stopping test."""
    test = None if problem.tolerance is None else _StoppingTest(problem.tolerance)
    for epoch in count():
        steps = run.steps_in(epoch)
        rows = rows[steps[rows] > 0]
        # Those with the most steps come first, so at any step the active clients are a prefix.
        rows = rows[np.lexsort((-run.sizes[rows], -steps[rows]))]
        executor.retain(rows)
        reusing = rows[:0]
        if test is not None and not problem.estimates and len(rows):
            norms = executor.gradient_norms(rows, bool(test_gives_step[rows].any()))
            tested, rows = rows, test.going_on(rows, norms)
            reusing = rows[test_gives_step[rows]]
            run.count_full_pass(tested)
            run.count_full_pass(reusing, -1)  # it is counted as their step
            executor.retain(rows)
        if not len(rows):
            return
        run.count_steps(rows, steps[rows])
        if len(reusing):  # these have one batch, and so come last
            executor.step_along_gradient(reusing)
        if test is not None and problem.estimates:
            rows = test.going_on(rows, _epoch_with_estimates(executor, rows, epoch) / steps[rows])
        elif len(reusing) < len(rows):
            executor.epoch(rows[: len(rows) - len(reusing)], epoch)


def _epoch_with_estimates(executor: Executor, rows: Integers, epoch: int) -> Norms:
    """Under plain SGD, how far an epoch moves is in proportion to the sum of its gradients."""
    before = executor.parameters(rows)
    executor.epoch(rows, epoch)
    moves: Tensor = (executor.parameters(rows) - before).norm(dim=1)
    return moves.numpy(force=True)


class _StoppingTest:
    """A client stops once its norm has shrunk to its tolerance times its first norm."""

    def __init__(self, tolerance: Tensor) -> None:
        self._thresholds = tolerance.numpy(force=True).astype(np.float64)
        self._is_first = True

    def going_on(self, rows: Integers, norms: Norms) -> Integers:
        if self._is_first:
            self._thresholds[rows] *= norms
            self._is_first = False
        return rows[~(norms <= self._thresholds[rows])]
