"""A strategy's function of a forward pass, added up over each client's samples."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fedsim.core.randomness import GLOBAL_GENERATORS_LOCK, seed_global_generators
from fedsim.training.batch_loss import LocalBatch, OtherModels, Runner
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model


@torch.no_grad()
def client_totals(
    function: Callable[[LocalBatch], Any],
    model: Model,
    run: LocalRun,
    problem: LocalProblem,
    other_models: OtherModels,
) -> Any:
    """Like the function's result, with a row for each client. The models are at their start."""
    starts = problem.start.expand(len(run.clients), -1)
    second_model = cache(lambda: model.copy_to(model.device))

    def batches(row: int) -> Iterator[LocalBatch]:
        def other(parameters: Tensor, buffers: Tensor | None) -> Runner:
            return _evaluating(second_model(), *other_models(parameters, buffers, row))

        own = _evaluating(model, starts[row], [buffer[row] for buffer in problem.buffers])
        for batch in run.slices_of(row, model.evaluation_size):
            yield LocalBatch(batch.samples, row, own, other)

    totals = []
    for row, seed in enumerate(run.full_pass_seeds.tolist()):
        total = None
        for number, batch in enumerate(batches(row)):
            with GLOBAL_GENERATORS_LOCK:
                seed_global_generators((seed + number) % 2**64, model.device)
                part = tree_map(_checked, function(batch))
            total = part if total is None else tree_map(torch.add, total, part)
        totals.append(total)
    return tree_map(lambda *rows: torch.stack(rows), *totals)


def _evaluating(model: Model, parameters: Tensor, buffers: list[Tensor]) -> Runner:
    model = model.at(parameters, model.layout.join_buffers(buffers))
    model.set_mode(False, 0)
    return Runner(model, model.with_loss)


def _checked(part: object) -> Tensor:
    if not isinstance(part, Tensor) or part.dtype == torch.bool:
        raise TypeError(
            "the function of evaluate must return sums over its batch: a tensor of numbers, or a "
            "dict of such tensors"
        )
    return part
