"""The gate under `[privacy]`: it passes what is noised or disclosed, and withholds the rest."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError, abridge
from fedsim.core.noise import FRESH_NOISE
from fedsim.federation.cohort import Cohort
from fedsim.federation.messages import COUNTS_OF_WORK, TRUTH, UPDATE, Report, counts_of_work
from fedsim.federation.replies import Replies
from fedsim.federation.rounds import Outcome
from fedsim.federation.stages.base import Outgoing, Stage, TrialRound
from fedsim.federation.stages.gate import Gate, Totals
from fedsim.federation.stages.privacy import views
from fedsim.federation.stages.privacy.disclosures import Disclosure
from fedsim.federation.stages.privacy.mechanism import Mechanism
from fedsim.federation.stages.privacy.public_buffers import PublicBuffers
from fedsim.federation.stages.privacy.risk import RELATIVE_ENTROPY
from fedsim.federation.strategy import Federation, Server, Tensors, Update
from fedsim.training.backends.private.mechanism import DPSGD
from fedsim.training.layout import Buffers
from fedsim.training.local_training import LocalTraining

logger = logging.getLogger(__name__)

_ATTACHMENTS = {
    UPDATE: Disclosure.RECORDED_UPDATES,
    TRUTH: Disclosure.RECORDED_SAMPLES,
    RELATIVE_ENTROPY: Disclosure.RISK,
}


@dataclass(frozen=True)
class PrivacyGate(Gate):
    """It follows the `Mechanism` among the stages."""

    mechanism: Mechanism
    disclosed: set[Disclosure]
    """What may pass without noise. It is complete before round 1."""
    secret_cohort: bool = False
    """Whether amplification is claimed, so that the model must not show who took part."""
    one_at_a_time: bool = False
    """For a strategy that would let one client's data into another's update."""
    public_buffers: PublicBuffers | None = None

    def adapted(self, trial: TrialRound) -> Stage:
        if trial.withheld_logs:
            logger.warning(
                "The strategy's log of %s is withheld, because noise at the server does not cover "
                "it.",
                abridge(trial.withheld_logs),
            )
        if trial.mixes_clients:
            logger.warning(
                "The strategy's update of a client depends on the others that train beside it, "
                "which epsilon does not allow for. Clients therefore train one at a time, which is "
                "slower."
            )
        return replace(self, one_at_a_time=trial.mixes_clients)

    # The client half.

    @property
    def isolates_clients(self) -> bool:
        return self.one_at_a_time

    @property
    def dp_sgd(self) -> DPSGD | None:
        own = self.mechanism
        return DPSGD(own.clip_norm, own.noise_multiplier, own.source) if own.for_samples else None

    def train(
        self,
        train: Callable[[Cohort], Update],
        training: LocalTraining,
        state: Tensors,
        received: Tensors,
        stages: Sequence[Stage],
    ) -> Update:
        if not self.mechanism.on_client:  # whatever it makes of the data is clipped afterwards
            return train(views.PrivateCohort(training, state, received, stages))
        kind = views.CohortUnderDPSGD if self.mechanism.for_samples else views.NoisedCohort
        cohort = kind(training, _copied(state), _copied(received), stages)
        update = train(cohort)
        if cohort.to_replay is None:
            return update
        return train(kind(training, state, received, stages, cohort.to_replay))

    def encode(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        """A new message, so that whatever is not named here stays behind."""
        noised, disclosed = self.mechanism.on_client, self.disclosed
        return Outgoing(
            model=outgoing.model,
            state=outgoing.state,
            weights=outgoing.weights if noised else np.ones_like(outgoing.weights),
            send=outgoing.send if noised else self._clipped(outgoing),
            log=outgoing.log if noised else {},
            work=self._work(training, outgoing),
            floats=outgoing.floats if Disclosure.FLOAT_BUFFERS in disclosed else None,
            integers=outgoing.integers if Disclosure.INTEGER_BUFFERS in disclosed else None,
            attachments={n: v for n, v in outgoing.attachments.items() if self._may_attach(n)},
        )

    @property
    def passes_polls(self) -> bool:
        return False

    def scores(self, evaluate: Callable[[], dict[str, Totals]]) -> dict[str, Totals]:
        return evaluate() if Disclosure.METRICS in self.disclosed else {}

    def description(self, text: str) -> str:
        return "withheld" if self.mechanism.source == FRESH_NOISE else text

    def _work(self, training: LocalTraining, outgoing: Outgoing) -> dict[str, Tensor]:
        """When a client stopped follows from its data, unless it saw only noised gradients."""
        if self.mechanism.for_samples or not training.may_have_stopped_early:
            return {name: outgoing.work[name] for name in COUNTS_OF_WORK}
        plan = training.plan
        epochs, rest = np.divmod(plan.steps, plan.steps_per_epoch)
        examples = epochs * plan.sizes + rest * plan.width
        return counts_of_work(plan.steps, plan.steps_per_epoch, examples, 0 * examples)

    def _clipped(self, outgoing: Outgoing) -> dict[str, Tensor]:
        send, model = outgoing.send, outgoing.model
        if list(send) != [views.STEP] or send[views.STEP].shape[1:] != model.shape:
            sent = ", ".join(f"{name} {list(rows.shape[1:])}" for name, rows in send.items())
            raise InputError(
                "privacy.noise_at: noise at the server covers a message that is one step of the "
                f'model\'s size, "{views.STEP}", and this strategy sends {sent or "nothing"}. Set '
                'privacy.noise_at = "client".'
            )
        step = send[views.STEP]
        # Clipped once more, since the strategy may have changed it.
        return {views.STEP: self.mechanism.clip(step.to(torch.result_type(step, model)))}

    def _may_attach(self, name: str) -> bool:
        kind = name.partition("/")[0]
        is_noised = kind == UPDATE and self.mechanism.on_client
        return is_noised or _ATTACHMENTS.get(kind) in self.disclosed

    # The server half.

    @property
    def needs_true_updates(self) -> str:
        return "" if self.mechanism.on_client else "privacy noise at the server"

    def federation(self, federation: Federation) -> Federation:
        return views.PrivateFederation(**_fields(federation))

    def server(self, server: Server) -> Server:
        return views.ServerOfSecretCohort(**_fields(server)) if self.secret_cohort else server

    def address(self, address: Callable[[Server], Tensors], server: Server) -> Tensors:
        if not self.secret_cohort:
            return address(server)
        # Everyone is addressed, so that what a client gets cannot depend on who else takes part.
        everyone = torch.arange(len(server.federation.sizes))
        addressed = address(replace(server, clients=everyone))
        return {name: rows[server.clients] for name, rows in addressed.items()}

    def replies(self, reports: list[Report], federation: Federation, round: int) -> Replies:
        if self.mechanism.on_client:
            return super().replies(reports, federation, round)
        kind = views.NoisySumOfSecretCohort if self.secret_cohort else views.NoisySum
        return kind(reports, federation, self.mechanism, round)

    def buffers(self, merged: Buffers, parameters: Tensor, round: int) -> Buffers:
        if self.public_buffers is None:
            return merged
        return self.public_buffers.renewed(parameters, merged, round)

    @property
    def hides_cohort(self) -> bool:
        return self.secret_cohort

    def overrule(self, outcome: Outcome) -> Outcome:
        """With noise at the server, an empty round must look like any other."""
        return outcome if self.mechanism.on_client else Outcome.UPDATED


def _copied(tensors: Tensors) -> Tensors:
    return {name: value.clone() for name, value in tensors.items()}


def _fields(instance: Federation | Server) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}
