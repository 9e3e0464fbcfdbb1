"""The clients' side of a round, as a strategy sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.training.batch_loss import LocalBatch
from fedsim.training.gradient_rule import Rule
from fedsim.training.local_training import LocalTraining, Procedure
from fedsim.training.objective import Pull, Terms
from fedsim.training.own_loop import Loop
from fedsim.training.parts import Part
from fedsim.training.settings import ClientSettings


@dataclass(frozen=True)
class Descent:
    """One call of `Cohort.descend` or `Cohort.train`."""

    training: LocalTraining
    start: Tensor
    """`[clients, P]`."""
    terms: Terms
    tolerance: Tensor | None
    procedure: Procedure

    @property
    def can_be_replayed(self) -> bool:
        """Whether it is the scenario's own training of the whole model, whatever its terms."""
        procedure, is_whole = self.procedure, self.training.trainer.sharing.is_whole
        is_usual = procedure.part is None and procedure.buffers is None
        return is_whole and is_usual and not procedure.runs_own_code


AfterDescent = Callable[[Descent, Tensor], Tensor]
Totals = TypeVar("Totals", Tensor, dict[str, Tensor])


class Cohort:
    """Some of a round's clients, trained together.

    A node calls `Strategy.train` once for each chunk of its clients, from several threads at
    once, so a row of the result must depend on that client alone.
    Numbers that differ by client have the shape `[clients, 1]`,
    which broadcasts against parameters, `[clients, P]`.
    """

    def __init__(
        self,
        training: LocalTraining,
        state: dict[str, Tensor],
        received: dict[str, Tensor],
        after_descent: Sequence[AfterDescent] = (),
    ) -> None:
        self._training = training
        self._after_descent = after_descent
        self.state = state
        """The clients' stored tensors, as `Strategy.client_state` declared them."""
        self.received = received
        """What `Strategy.broadcast` and `Strategy.address` sent."""

    def __len__(self) -> int:
        return len(self._training.clients)

    @property
    def clients(self) -> Tensor:
        """The clients' numbers, `[clients]`."""
        return torch.tensor(self._training.clients)

    @property
    def round(self) -> int:
        return self._training.round

    @property
    def lr(self) -> float:
        """This round's learning rate."""
        return self._training.lr

    @property
    def settings(self) -> ClientSettings:
        """The scenario's `[client]` section."""
        return self._training.trainer.settings

    @property
    def sizes(self) -> Tensor:
        """Each client's number of samples."""
        return self._column(self._training.sizes)

    @property
    def steps(self) -> Tensor:
        """The optimiser steps that each client has taken in this round so far."""
        return self._column(self._training.work.steps)

    @property
    def buffers(self) -> Tensor:
        """A copy of the buffers with which the round began, as float64 `[clients, B]`."""
        own = self._training.initial_buffers(np.arange(len(self)))
        return own.to_vector().to(self._training.trainer.device)

    def descend(
        self,
        start: Tensor,
        pull: Pull | None = None,
        *,
        linear: Tensor | None = None,
        penalty: Callable[[Tensor], Tensor] | None = None,
        tolerance: float | Tensor | None = None,
        estimate: bool = False,
        part: Part | None = None,
        epochs: float | Tensor | None = None,
        steps: int | Tensor | None = None,
        buffers: Tensor | None = None,
        loss: Callable[[LocalBatch], Tensor] | None = None,
        rule: Rule | None = None,
    ) -> Tensor:
        """Train with the scenario's optimiser, and return `[clients, P]`.

        Each client minimises f(u) + pull + <linear, u> + penalty(u), where f is its loss with
        weight decay. `start` and `linear` are `[P]` or `[clients, P]`. `penalty` maps
        `[clients, P]` to `[clients]` and is slower than the other two terms.

        With `tolerance`, a client stops before any epoch at which that objective's gradient, on
        all its data in evaluation mode, has shrunk to `tolerance` times its norm at `start`. With
        `estimate`, which needs plain SGD, each epoch's mean gradient is held against the first
        epoch's instead, and that costs no pass.

        `part` is trained alone: the rest stays bit for bit. `epochs` or `steps` replace the
        scenario's. `loss` maps one client's `LocalBatch` to the number to minimise in place of the
        scenario's loss; it may be called more than once for a batch. `rule` maps a `LocalStep` to
        the gradient that takes the place of that loss's.

        Every call has a new optimiser and batches of its own. It starts from the round's buffers,
        or from `buffers`, `[clients, B]`, which it then updates in place. Those that are sent are
        of the first call that trains shared parameters. So train the shared model first, and a
        personal one after it.
        """
        if tolerance is not None and not (loss is None and rule is None):
            raise ValueError("tolerance tests the scenario's loss, so leave out loss and rule")
        if estimate and (tolerance is None or not self.settings.is_plain_sgd):
            raise ValueError("estimate needs a tolerance, and SGD without momentum or clipping")
        tolerances = None if tolerance is None else self._column(tolerance)[:, 0]
        procedure = Procedure(
            part, self._epochs(epochs, steps), buffers, loss, rule, None, estimate
        )
        return self._descend(start, Terms(pull, linear, penalty), tolerances, procedure)

    def train(
        self, start: Tensor, loop: Loop, *, part: Part | None = None, buffers: Tensor | None = None
    ) -> Tensor:
        """Like `descend`, with a training loop of your own, one client at a time.

        `loop(module, loader, row)` trains an ordinary `nn.Module` in place. The `DataLoader` gives
        (inputs, targets) in batches of `client.batch_size`, shuffled anew in each pass. `row` is
        the client's place in the cohort. The global random generators are seeded for the client.
        """
        return self._descend(start, Terms(), None, Procedure(part, buffers=buffers, loop=loop))

    def gradient(self, at: Tensor) -> Tensor:
        """The gradient of each client's loss on all its data, in evaluation mode."""
        return self._training.gradient(at)

    def loss(self, at: Tensor, buffers: Tensor | None = None) -> Tensor:
        """Each client's mean loss on all its data, in evaluation mode and without weight decay."""
        training = self._training
        totals = training.scores(at, buffers, training.trainer.data)
        training.plan.count_full_pass(np.arange(len(self)))
        return self._column(totals["loss"] / totals["count"].clamp(min=1))

    def evaluate(
        self, at: Tensor, function: Callable[[LocalBatch], Totals], buffers: Tensor | None = None
    ) -> Totals:
        """A forward pass over each client's data, in evaluation mode and without a gradient.

        `function` maps one client's `LocalBatch` to sums over that batch: a tensor, or a dict of
        tensors. They are added up over the client's batches, and get a row for each client.
        """
        totals: Totals = self._training.totals(at, buffers, function)
        return totals

    def normal(self, purpose: str) -> Tensor:
        """Standard normal `[clients, P]`, decided by the seed, `purpose`, round and client."""
        return self._training.normal(purpose)

    def _descend(
        self, start: Tensor, terms: Terms, tolerance: Tensor | None, procedure: Procedure
    ) -> Tensor:
        training, descents = self._training, self._training.descents
        if procedure.buffers is not None and procedure.buffers.shape[:-1] != (len(self),):
            raise ValueError("buffers must have a row for each client, as cohort.buffers has")
        result = training.descend(start, terms, tolerance, procedure)
        for change in self._after_descent if training.descents > descents else ():
            result = result.contiguous()
            starts = start.to(result).expand_as(result)
            result = change(Descent(training, starts, terms, tolerance, procedure), result)
        return result

    def _epochs(
        self, epochs: float | Tensor | None, steps: int | Tensor | None
    ) -> NDArray[np.float64] | None:
        if epochs is None and steps is None:
            return None
        given = torch.as_tensor(steps if epochs is None else epochs, dtype=torch.float64)
        if not (epochs is None or steps is None) or not (given.isfinite() & (given >= 0)).all():
            raise ValueError("give either epochs or steps, and no number below 0")
        each = given.reshape(-1).expand(len(self)).numpy(force=True)
        return each / self._training.plan.steps_per_epoch if epochs is None else each

    def _column(self, values: object) -> Tensor:
        trainer = self._training.trainer
        tensor = torch.as_tensor(values, dtype=trainer.model.layout.dtype, device=trainer.device)
        return tensor.reshape(-1, 1).expand(len(self), 1)
