"""A stopping test that takes no pass over the data.

Under plain SGD, an epoch's displacement over the rate and the number of steps is the mean of that
epoch's gradients. Its norm stands in for that of the gradient on all the data.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np
from torch import Tensor

from fedsim.training.local_run import LocalProblem, LocalRun


def descend_until_estimate(
    descend: Callable[[LocalRun, LocalProblem], Tensor], run: LocalRun, problem: LocalProblem
) -> Tensor:
    """Stop after the epoch whose estimate is at most `problem.tolerance` times the first one's."""
    assert problem.tolerance is not None
    u, tolerance = problem.start.expand(len(run.clients), -1), problem.tolerance.numpy(force=True)
    goes_on = np.ones(len(run.clients), np.bool_)
    for epoch in count():
        steps = run.steps_in(epoch).clip(0) * goes_on
        if not steps.any():
            break
        one_epoch = replace(run, steps=steps, first_epoch=epoch)
        before, u = u, descend(one_epoch, replace(problem, start=u, tolerance=None))
        estimates = (u - before).norm(dim=1).numpy(force=True) / np.maximum(steps, 1)
        if epoch == 0:
            thresholds = tolerance * estimates
        goes_on &= estimates > thresholds
    return u
