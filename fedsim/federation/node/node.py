"""A node: hosts any number of clients, with their data and state."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.errors import InputError, RefusalError
from fedsim.core.named_sets import SERVER, can_name_a_set
from fedsim.core.randomness import Integers, borrowed_global_generators, seeded
from fedsim.core.tensor_groups import flatten
from fedsim.federation.cohort import AfterDescent, Cohort, Descent
from fedsim.federation.messages import (
    CLIENT_SECONDS,
    Assignment,
    Broadcast,
    ClientRows,
    Report,
    Scores,
    joined_rows,
)
from fedsim.federation.node import traffic
from fedsim.federation.node.accumulator import UpdateAccumulator, rows_where
from fedsim.federation.node.backend_choice import backend_for, chooser_on
from fedsim.federation.node.chunk import Chunk
from fedsim.federation.node.client_states import ClientStates
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.requirements import Requirements
from fedsim.federation.schedulers.clock import simulated_seconds
from fedsim.federation.server.client_models import personal_layout
from fedsim.federation.stages.base import Outgoing, restrictions_of
from fedsim.federation.strategy import Update
from fedsim.federation.strategy_kinds import SelectingStrategy
from fedsim.federation.validation import checked_update, named_tensors
from fedsim.training.chunk_threads import ChunkThreads
from fedsim.training.layout import Buffers
from fedsim.training.planted_weights import sign_of_planting
from fedsim.training.process import deterministic_kernels
from fedsim.training.trainer import Trainer

_Result = TypeVar("_Result")


class Node:
    def __init__(self, setup: NodeSetup, device: torch.device) -> None:
        choice = backend_for(setup, device)
        self.description = f"{choice.name} on {device.type} ({choice.reason})"
        device = device if device.type == "cuda" else torch.device("cpu")
        data = setup.data.to(device)
        data.samples.start_loading()
        obstacle = cache(lambda: chooser_on(device, setup).obstacle_to_own_loss(choice))

        def new_trainer() -> Trainer:
            backend = choice.build(setup.model.copy_to(device), setup.settings)
            return Trainer(backend, data, setup.seed, setup.augmentation, setup.sharing, obstacle)

        self._threads = ChunkThreads(new_trainer)
        self.trainer = self._threads.trainer
        self._strategy = setup.strategy
        self._requirements = Requirements.of(setup.strategy)
        self._halves = setup.client_halves()
        self._refuses_planted_weights = setup.refuses_planted_weights
        self._restrictions = restrictions_of(self._halves)
        self.initial_model = setup.sharing.shared.read(setup.model.with_loss)
        if named := list(filter(can_name_a_set, setup.held_out)):
            raise RefusalError(
                f"its data has the test set '{named[0]}', and only a server scores those. Give the "
                "server the test samples, or let the data function return no test_sets"
            )
        held_out = {split: held for split, held in setup.held_out.items() if split != SERVER}
        self._splits = {"train": data.samples, **held_out}
        self.states = ClientStates(setup.client_state(), data.clients, setup.state_bytes)

    def train(self, broadcast: Broadcast, assignment: Assignment) -> Report:
        """Train the assigned clients chunk by chunk, and add up their updates."""
        down = traffic.bytes_down(broadcast, assignment)
        broadcast = broadcast.filled(*self.initial_model)
        if self._refuses_planted_weights:
            self._require_honest_model(broadcast.parameters, broadcast.buffers)
        singles = self._requirements.single_updates or assignment.is_poll
        singles |= any(half.needs_single_updates for half in self._halves)
        sums = UpdateAccumulator(broadcast.buffers, singles, self._requirements.single_buffers)
        work = self._poll_chunk if assignment.is_poll else self._train_chunk

        def summed(trainer: Trainer, own: Assignment) -> Report:
            outgoing, keep = work(trainer, broadcast, own)
            outgoing, late = self._with_costs(outgoing, own, down)
            report = sums.summed(own.clients, outgoing, keep.values(), late)
            good = rows_where(report.accepted)
            self.states.propose(own.clients[good], {name: v[good] for name, v in keep.items()})
            return report

        self._map(summed, assignment, sums.add)
        report = sums.report()
        for half in self._halves:
            report = half.encode_report(report, broadcast)
        return report

    def answer(self, questions: dict[int, bytes]) -> dict[int, bytes]:
        return {
            client: answer
            for half in self._halves
            for client, question in questions.items()
            if (answer := half.answer(client, question)) is not None
        }

    def score(self, broadcast: Broadcast) -> Scores:
        """The model's totals on all the samples that this node holds."""
        if not self._restrictions.gives_scores:
            return {}
        trainer = self.trainer
        model = trainer.sharing.whole_model(broadcast.parameters, broadcast.buffers)
        with seeded(trainer.seed, "client evaluation", device=trainer.device):
            return {name: trainer.backend.score(*model, own) for name, own in self._splits.items()}

    def score_clients(self, broadcast: Broadcast, assignment: Assignment) -> ClientRows:
        """Each client's totals under the model that serves it.

        They are on the parts that it holds out, or without any on its training samples.
        """
        if not self._restrictions.gives_scores:
            return {}
        parts = self.trainer.data.held_out or {"train": self.trainer.data}

        def scores(chunk: Chunk, parameters: Tensor, buffers: Tensor | None) -> ClientRows:
            score = partial(chunk.training.scores, parameters, buffers)
            return flatten(**{split: score(part) for split, part in parts.items()})

        return self._of_served_models(scores, broadcast, assignment)

    def client_models(self, broadcast: Broadcast, assignment: Assignment) -> ClientRows:
        """As "model/NAME", the tensors of `personal_layout`."""
        layout = personal_layout(self._requirements, self.trainer.sharing)

        def tensors(chunk: Chunk, parameters: Tensor, buffers: Tensor | None) -> ClientRows:
            whole = chunk.training.whole_models(parameters, buffers)
            names = layout.parameters.names + layout.buffer_names
            return flatten(model={name: whole[name].cpu() for name in names})

        return self._of_served_models(tensors, broadcast, assignment)

    def roster(self) -> tuple[Integers, Integers, str]:
        """Its clients, their numbers of samples, and how it trains."""
        description = self.description if self._restrictions.describes_training else "withheld"
        return self.trainer.data.clients, self.trainer.data.sizes, description

    def _require_honest_start(self, sent: Broadcast, descent: Descent, result: Tensor) -> Tensor:
        """A strategy may train from other weights of the server's than its model."""
        for start in descent.start if descent.training.descents == 1 else ():
            if not start.equal(sent.parameters.to(start)):
                self._require_honest_model(start, sent.buffers)
        return result

    def _require_honest_model(self, parameters: Tensor, buffers: Buffers) -> None:
        trainer = self.trainer
        weights = trainer.sharing.whole_model(parameters, buffers)
        with seeded(trainer.seed, "planted weights", device=trainer.device):
            sign = sign_of_planting(trainer.model.at(*weights), trainer.data.samples)
        if sign is not None:
            raise RefusalError(
                f"the model looks built to copy its samples: {sign}. If the model is honest, the "
                "device's owner can set refuse_planted_weights = false"
            )

    def _map(
        self,
        work: Callable[[Trainer, Assignment], _Result],
        assignment: Assignment,
        take: Callable[[_Result], None],
    ) -> None:
        """Work on the chunks side by side, and take their results in order."""

        def on_chunk(trainer: Trainer, rows: Integers) -> list[_Result]:
            parts = rows[:, None] if self._restrictions.isolates_clients else [rows]
            return [work(trainer, assignment.select(part)) for part in parts]

        with (
            borrowed_global_generators(self.trainer.device),
            deterministic_kernels(self.trainer.device),
            self.trainer.backend.process_settings(),
            self._threads.map(on_chunk, assignment.clients) as chunks,
        ):
            for results in chunks:
                for result in results:
                    take(result)

    def _train_chunk(
        self, trainer: Trainer, broadcast: Broadcast, own: Assignment
    ) -> tuple[Outgoing, dict[str, Tensor]]:
        """What the chunk's clients send, and the state that they would keep."""
        chunk = Chunk.of(trainer, broadcast, own, self.states.gather(own.clients))

        def by_strategy(cohort: Cohort) -> Update:
            update = self._strategy.train(cohort, broadcast.parameters.clone())
            return checked_update(update, len(own.clients))

        train: Callable[[Cohort], Update] = by_strategy
        for half in self._halves:
            train = partial(half.train, train)
        after_descent: list[AfterDescent] = [half.after_descent for half in self._halves]
        if self._refuses_planted_weights:
            after_descent.append(partial(self._require_honest_start, broadcast))
        update = train(chunk.cohort(after_descent))
        outgoing = chunk.outgoing(broadcast.parameters, update, self._requirements.sends_buffers)
        for half in self._halves:
            outgoing = half.encode(chunk.training, outgoing)
        # From here on the reply is made of `outgoing` alone.
        return outgoing, update.keep | outgoing.state

    def _poll_chunk(
        self, trainer: Trainer, broadcast: Broadcast, own: Assignment
    ) -> tuple[Outgoing, dict[str, Tensor]]:
        if not (isinstance(self._strategy, SelectingStrategy) and self._restrictions.answers_polls):
            raise InputError(
                "strategy.name: these clients answer no poll. Choose another strategy."
            )
        chunk = Chunk.of(trainer, broadcast, own, self.states.gather(own.clients), "poll batches")
        answers = self._strategy.poll(chunk.cohort(), broadcast.parameters.clone())
        update = Update(named_tensors(answers, "poll", len(own.clients)))
        return chunk.outgoing(broadcast.parameters, update, with_buffers=False), {}

    def _with_costs(
        self, outgoing: Outgoing, own: Assignment, down: int
    ) -> tuple[Outgoing, NDArray[np.bool_]]:
        """With the clients' bytes and simulated times, and whether each is late."""
        up, count = traffic.bytes_up(outgoing), len(own.clients)
        if self._requirements.pools_data:  # whose one client is the server itself
            down = up = 0
        ones, late = torch.ones(count, dtype=torch.float64), np.zeros(count, np.bool_)
        work = outgoing.work | {"bytes_down": down * ones, "bytes_up": up * ones}
        if own.timing is not None:
            gradients = work["gradient_evaluations"]
            work[CLIENT_SECONDS], late = simulated_seconds(own.timing, down, gradients, up)
        return replace(outgoing, work=work), late

    def _of_served_models(
        self,
        measure: Callable[[Chunk, Tensor, Tensor | None], ClientRows],
        broadcast: Broadcast,
        assignment: Assignment,
    ) -> ClientRows:
        def on_chunk(trainer: Trainer, own: Assignment) -> ClientRows:
            stored = self.states.gather(own.clients)
            chunk = Chunk.of(trainer, broadcast, own, stored, "personal batches")
            served = chunk.served_models(self._strategy, broadcast.parameters.clone())
            return {"clients": torch.from_numpy(own.clients), **measure(chunk, *served)}

        parts: list[ClientRows] = []
        self._map(on_chunk, assignment, parts.append)
        return joined_rows(parts)
