"""Local training of one chunk of clients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers, hashed, seed_generator
from fedsim.data.samples import ClientData
from fedsim.training.batch_loss import BatchLoss, LocalBatch, OtherModels
from fedsim.training.forward_pass import client_totals
from fedsim.training.gradient_rule import Rule
from fedsim.training.layout import Buffers
from fedsim.training.local_run import LocalProblem, LocalRun, Work
from fedsim.training.objective import Terms
from fedsim.training.own_loop import Loop, run_own_loop
from fedsim.training.parts import Part
from fedsim.training.process import share_rows
from fedsim.training.settings import whole_steps
from fedsim.training.sharing import Kept
from fedsim.training.trainer import Trainer


@dataclass(frozen=True)
class Procedure:
    """How a descent departs from the scenario's local training; see `Cohort.descend`."""

    part: Part | None = None
    epochs: NDArray[np.float64] | None = None
    buffers: Tensor | None = None
    loss: Callable[[LocalBatch], Tensor] | None = None
    rule: Rule | None = None
    loop: Loop | None = None
    estimates: bool = False

    @property
    def runs_own_code(self) -> bool:
        """Whether a function of the strategy sees the clients' data or their gradients."""
        return not (self.loss is None and self.rule is None and self.loop is None)


_USUAL = Procedure()


class LocalTraining:
    """One round of some clients. The counts of work add up over its calls.

    Its arguments and results are the shared part of the model. It adds the rest for the back end.
    """

    def __init__(
        self,
        trainer: Trainer,
        clients: Integers,
        epochs: NDArray[np.float64],
        buffers: Buffers,
        round: int,
        lr: float,
        kept: Kept | None = None,
        stream: str = "batches",
    ) -> None:
        self.trainer = trainer
        self.clients = clients
        self.round = round
        self.lr = lr
        self._sharing, self._stream = trainer.sharing, stream
        self.layout = self._sharing.shared
        _, self.sizes = trainer.data.locate(clients)
        parameters, own = kept or self._sharing.initial_kept
        self.kept = Kept(parameters.to(trainer.device).expand(len(clients), -1), own)
        """As the latest descent leaves it."""
        self._sent_buffers = self._trained_buffers = buffers
        self.has_trained_shared = False
        self.work = Work.none_yet(len(clients), trainer.device)
        self.descents = 0
        self.may_have_stopped_early = False
        """Whether a stopping test or a strategy's own loop decided how much work was done."""
        widths = trainer.settings.batch_sizes(self.sizes)
        per_epoch = -(-self.sizes // widths)
        self.plan = LocalRun(
            batcher=trainer.batcher,
            clients=clients,
            sizes=self.sizes,
            lr=lr,
            width=int(widths.max()),
            steps_per_epoch=per_epoch,
            steps=whole_steps(epochs, per_epoch),
            batch_seeds=self._batch_seeds(),
            full_pass_seeds=hashed(trainer.seed, "full pass", round, clients),
            work=self.work,
        )
        self.attachments: dict[str, Tensor] = {}
        """What stages send to the server beside the strategy's message."""
        self._epochs = epochs

    @property
    def buffers(self) -> Buffers:
        """Those to send, a row for each client: of the first descent on shared parameters."""
        return Buffers(*(flat.expand(len(self.clients), -1) for flat in self._trained_buffers))

    def initial_buffers(self, rows: Integers) -> Buffers:
        """The buffers with which these clients began the round, a row for each."""
        return Buffers(*(flat.expand(len(self.clients), -1)[rows] for flat in self._sent_buffers))

    def again(self, trainer: Trainer, rows: Integers) -> "LocalTraining":
        """The round afresh for some clients: the same batches, on another trainer's data."""
        clients, buffers = self.clients[rows], self.initial_buffers(rows)
        return LocalTraining(trainer, clients, self._epochs[rows], buffers, self.round, self.lr)

    def descend(
        self, start: Tensor, terms: Terms, tolerance: Tensor | None, procedure: Procedure = _USUAL
    ) -> Tensor:
        """Train from `start`; see `Cohort.descend`."""
        sharing, count = self._sharing, len(self.clients)
        trained, run = self.trainer.trained_in(procedure.part), self.run_of(procedure.epochs)
        if trained == frozenset() or not run.steps.any():
            return self._on_device(start).expand(count, -1).clone()
        self.descents += 1
        self.may_have_stopped_early |= tolerance is not None or procedure.loop is not None
        problem = self._problem(start, procedure.buffers, self._sent_buffers)
        loss = procedure.loss and BatchLoss(procedure.loss, self._other_models(problem.buffers))
        terms = sharing.whole_terms(terms)
        problem = replace(
            problem,
            terms=terms,
            tolerance=tolerance,
            estimates=procedure.estimates,
            trained=trained,
            loss=loss,
            rule=procedure.rule,
        )
        result = self._method_of(procedure)(run, problem)
        buffers = sharing.buffers_of(self.layout, problem.buffers, count)
        if procedure.buffers is not None:
            procedure.buffers.copy_(buffers.to_vector())
        trains_shared = trained is None or not trained.isdisjoint(self.layout.parameters.names)
        if trains_shared and not self.has_trained_shared:
            self._trained_buffers, self.has_trained_shared = buffers, True
        if sharing.keeps:
            own = sharing.buffers_of(sharing.kept, problem.buffers, count)
            self.kept = Kept(sharing.kept_parameters(result), own)
        return sharing.shared_parameters(result)

    def gradient(self, at: Tensor) -> Tensor:
        """Each client's gradient on all its data; see `Cohort.gradient`."""
        problem = self._problem(at, None, self._trained_buffers)
        self.plan.count_full_pass(np.arange(len(self.clients)))
        return self._sharing.shared_parameters(self.trainer.backend.gradient(self.plan, problem))

    def scores(self, at: Tensor, buffers: Tensor | None, data: ClientData) -> dict[str, Tensor]:
        """The totals of `Task.score` on each client's samples in `data`."""
        problem = self._problem(at, buffers, self._trained_buffers)
        return self.trainer.backend.client_scores(self.plan, problem, data)

    def totals(
        self, at: Tensor, buffers: Tensor | None, function: Callable[[LocalBatch], Any]
    ) -> Any:
        """See `Cohort.evaluate`."""
        problem = self._problem(at, buffers, self._trained_buffers)
        self.plan.count_full_pass(np.arange(len(self.clients)))
        others = self._other_models(problem.buffers)
        return client_totals(function, self.trainer.model, self.plan, problem, others)

    def whole_models(self, at: Tensor, buffers: Tensor | None) -> dict[str, Tensor]:
        """All the tensors of the models that `scores` would run, with a row for each client."""
        problem, layout = self._problem(at, buffers, self._trained_buffers), self._sharing.whole
        values = layout.parameters.split(problem.start.expand(len(self.clients), -1))
        names = layout.parameters.names + layout.buffer_names
        return dict(zip(names, values + problem.buffers, strict=True))

    def normal(self, purpose: str) -> Tensor:
        """Standard normal `[clients, P]`; a client's row does not depend on who else trains."""
        return self._random(purpose, Tensor.normal_)

    def uniform(self, purpose: str) -> Tensor:
        return self._random(purpose, Tensor.uniform_)

    def _method_of(self, procedure: Procedure) -> Callable[[LocalRun, LocalProblem], Tensor]:
        if procedure.loop is not None:
            return partial(run_own_loop, procedure.loop, self.trainer)
        if procedure.loss is not None:
            return self.trainer.on_own_loss.descend
        return self.trainer.backend.descend

    def run_of(self, epochs: NDArray[np.float64] | None) -> LocalRun:
        run = replace(self.plan, batch_seeds=self._batch_seeds()) if self.descents else self.plan
        if epochs is None:
            return run
        return replace(run, steps=whole_steps(epochs, run.steps_per_epoch) * (epochs > 0))

    def _problem(self, parameters: Tensor, given: Tensor | None, usual: Buffers) -> LocalProblem:
        """At these shared parameters, and with the strategy's vector of buffers if it gave one."""
        size, count = self.layout.parameters.size, len(self.clients)
        if parameters.shape not in ((size,), (1, size), (count, size)):
            raise ValueError(
                f"parameters must have the shape [{size}] or [{count}, {size}], and have "
                f"{list(parameters.shape)}"
            )
        shared = usual if given is None else self.layout.buffers_from(given)
        buffers = self._sharing.whole_buffers(shared, self.kept.buffers, count)
        kept = self.kept.parameters if self.kept.parameters.numel() else None
        start = self._sharing.whole_parameters(self._on_device(parameters), kept)
        return LocalProblem(start, [buffer.to(self.trainer.device) for buffer in buffers])

    def _other_models(self, buffers: list[Tensor]) -> OtherModels:
        """For a descent that begins with these buffers."""
        sharing, kept = self._sharing, self.kept.parameters
        first = {n: b.clone() for n, b in zip(sharing.whole.buffer_names, buffers, strict=True)}

        def whole(
            parameters: Tensor, vector: Tensor | None, row: Tensor | int
        ) -> tuple[Tensor, list[Tensor]]:
            own = {name: rows[row] for name, rows in first.items()}
            if vector is not None:
                given = self.layout.split_buffers(self.layout.buffers_from(vector))
                own |= zip(self.layout.buffer_names, given, strict=True)
            parameters = self._on_device(parameters.detach())
            kept_row = kept[row] if kept.numel() else None
            return sharing.whole_parameters(parameters, kept_row), list(own.values())

        return whole

    def _random(self, purpose: str, fill: Callable[..., Tensor]) -> Tensor:
        rows = torch.empty(len(self.clients), self.layout.parameters.size, dtype=self.layout.dtype)
        seeds = hashed(self.trainer.seed, purpose, self.round, self.clients).tolist()

        def draw(places: list[int]) -> None:
            generator = torch.Generator()
            for place in places:
                fill(rows[place], generator=seed_generator(generator, seeds[place]))

        share_rows(draw, rows)
        return rows.to(self.trainer.device)

    def _batch_seeds(self) -> NDArray[np.uint64]:
        return hashed(self.trainer.seed, self._stream, self.round, self.clients, self.descents)

    def _on_device(self, parameters: Tensor) -> Tensor:
        return parameters.to(self.trainer.device, self.layout.dtype)
