"""Local training by somebody's own loop, on an ordinary module and `DataLoader`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from fedsim.core.errors import InputError
from fedsim.core.randomness import GLOBAL_GENERATORS_LOCK, hashed, seed_global_generators
from fedsim.data.samples import Collated, Request
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.probing.attributes import changed
from fedsim.training.trainer import Trainer

Loop = Callable[[nn.Module, DataLoader[Any], int], object]


def run_own_loop(loop: Loop, trainer: Trainer, run: LocalRun, problem: LocalProblem) -> Tensor:
    """As `Backend.descend`. Each client gets a new copy of the module."""
    layout, starts = trainer.model.layout, problem.start.expand(len(run.clients), -1)
    result = torch.empty_like(starts, memory_format=torch.contiguous_format)
    constants = trainer.model.unsent_fingerprints()
    for row, seed in enumerate(hashed(0, "module", run.batch_seeds).tolist()):
        model = trainer.model.copy_to(trainer.device)
        model.write(starts[row], layout.join_buffers([b[row] for b in problem.buffers]))
        model.with_loss.train().zero_grad()
        with model.training_only(problem.trained), GLOBAL_GENERATORS_LOCK, torch.enable_grad():
            seed_global_generators(seed, model.device)
            loop(model.module, _ClientLoader(trainer, run, row), row)
        model.with_loss.to(model.device)  # a loop may have moved the module to its own device
        if names := changed(constants, model.unsent_fingerprints()):
            raise InputError(
                f"strategy: its training loop changed '{names[0]}', which is frozen or was taken "
                "for a constant, and so is not sent. Leave it alone, or let the model train it."
            )
        result[row] = model.read()[0]
        for buffer, name in zip(problem.buffers, layout.buffer_names, strict=True):
            buffer[row] = model.with_loss.tensor(name).detach().view(buffer.shape[1:])
    run.work.loss_sum.fill_(torch.nan)  # the loop's losses are its own
    return result


class _ClientSamples(Dataset[Any]):
    def __init__(self, trainer: Trainer, client: int) -> None:
        self._trainer = trainer
        self._rows, _ = trainer.data.rows_of(np.array([client]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        (batch,) = self._trainer.data.samples.batches([Request(self._rows[[index]])])
        return tree_map_only(Tensor, lambda values: values[0], _as_given(self._trainer, batch))


class _ClientLoader(DataLoader[Any]):
    """Each pass gives the batches of the engine's next epoch, and counts them as steps."""

    def __init__(self, trainer: Trainer, run: LocalRun, row: int) -> None:
        width = min(run.width, int(run.sizes[row]))
        super().__init__(_ClientSamples(trainer, run.clients[row]), width)
        self._trainer, self._run, self._row, self._epochs = trainer, run, row, 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        run, row, epoch = self._run, self._row, self._epochs
        self._epochs += 1
        for batch in run.batches(row, epoch, len(self)):
            run.work.steps[row] += 1
            run.work.step_examples[row] += batch.size
            yield _as_given(self._trainer, batch.samples)


def _as_given(trainer: Trainer, batch: Collated) -> tuple[Any, Tensor]:
    """As the module and the user's loss take them."""
    task, (inputs, targets) = trainer.model.task, batch
    inputs = inputs if task.call.preprocess is None else task.call.preprocess(inputs)
    return inputs, targets.reshape(-1, *task.target_shape) if task.target_shape else targets
