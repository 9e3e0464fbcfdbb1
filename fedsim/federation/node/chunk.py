"""A chunk of a node's clients, made ready for a strategy's hook."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fedsim.federation.cohort import AfterDescent, Cohort
from fedsim.federation.messages import (
    ENGINE_PREFIX,
    OWN_MODEL,
    Assignment,
    Broadcast,
    counts_of_work,
)
from fedsim.federation.node.kept_state import kept_as_state, kept_in
from fedsim.federation.stages.base import Outgoing
from fedsim.federation.strategy import Strategy, Update
from fedsim.federation.strategy_kinds import PersonalStrategy
from fedsim.training.local_training import LocalTraining
from fedsim.training.trainer import Trainer


@dataclass(frozen=True)
class Chunk:
    training: LocalTraining
    state: dict[str, Tensor]
    """The strategy's entries of the clients' state."""
    engine_state: dict[str, Tensor]
    received: dict[str, Tensor]

    @classmethod
    def of(
        cls,
        trainer: Trainer,
        broadcast: Broadcast,
        own: Assignment,
        stored: dict[str, Tensor],
        stream: str = "batches",
    ) -> "Chunk":
        device = trainer.device
        # Copies, so that a strategy that works in place cannot affect the next chunk.
        received = {
            n: v.clone() for n, v in broadcast.extras.items() if not n.startswith(ENGINE_PREFIX)
        }
        received |= {name: value.to(device) for name, value in own.addressed.items()}
        buffers = broadcast.buffers
        if own.own_floats is not None:
            buffers = buffers._replace(floats=own.own_floats.to(device))
        state = {name: value.to(device) for name, value in stored.items()}
        engines = {name: state.pop(name) for name in list(state) if name.startswith(ENGINE_PREFIX)}
        kept = kept_in(engines, trainer.sharing.kept)
        training = LocalTraining(
            trainer, own.clients, own.epochs, buffers, own.round, own.lr, kept, stream
        )
        return cls(training, state, engines, received)

    def cohort(self, after_descent: Sequence[AfterDescent] = ()) -> Cohort:
        return Cohort(self.training, self.state, self.received, after_descent)

    def served_models(self, strategy: Strategy, z: Tensor) -> tuple[Tensor, Tensor | None]:
        """The shared parameters that serve each client, and their buffers if those are special."""
        own = self.received.pop(OWN_MODEL, z)
        if not isinstance(strategy, PersonalStrategy):
            return own, None
        found = strategy.personal_model(self.cohort(), z)
        parameters, buffers = found if isinstance(found, tuple) else (found, None)
        if not isinstance(parameters, Tensor):
            raise TypeError("personal_model must return parameters, or parameters and buffers")
        return parameters, buffers

    def outgoing(self, model: Tensor, update: Update, with_buffers: bool) -> Outgoing:
        """What the clients would send and store now, before the stages."""
        training, work = self.training, self.training.work
        logs = counts_of_work(
            work.steps, training.plan.steps_per_epoch, work.step_examples, work.full_examples
        )
        logs["local_loss"] = work.loss_sum.cpu() / logs["local_steps"]
        floats, integers = training.buffers if with_buffers else (None, None)
        return Outgoing(
            model=model,
            state=self.engine_state | kept_as_state(training.kept),
            weights=training.sizes,
            send=update.send,
            log=update.log,
            work=logs,
            floats=floats,
            integers=integers,
            attachments=training.attachments,
        )
