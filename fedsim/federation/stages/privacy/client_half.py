"""Privacy on a client: the gate passes what is noised or disclosed, and withholds the rest.

The stages after it may recode an `Outgoing`, but add nothing to it from the clients' data.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.federation.cohort import Cohort, Descent
from fedsim.federation.messages import COUNTS_OF_WORK, TRUTH, UPDATE, counts_of_work
from fedsim.federation.stages.base import ClientHalf, Outgoing, Restrictions
from fedsim.federation.stages.privacy import views
from fedsim.federation.stages.privacy.disclosures import Disclosure
from fedsim.federation.stages.privacy.mechanism import Mechanism
from fedsim.federation.stages.privacy.risk import RELATIVE_ENTROPY, RiskEstimate
from fedsim.federation.strategy import Tensors, Update
from fedsim.training.backends.private.mechanism import DPSGD
from fedsim.training.local_training import LocalTraining
from fedsim.training.noise import FRESH_NOISE

_ATTACHMENTS = {
    UPDATE: Disclosure.RECORDED_UPDATES,
    TRUTH: Disclosure.RECORDED_SAMPLES,
    RELATIVE_ENTROPY: Disclosure.RISK,
}


class PrivacyGate(ClientHalf):
    def __init__(
        self,
        mechanism: Mechanism,
        disclosed: set[Disclosure],
        isolates_clients: bool,
        risk: RiskEstimate | None,
    ) -> None:
        """`disclosed` may pass without noise."""
        self.mechanism, self.disclosed, self._risk = mechanism, disclosed, risk
        dp_sgd = DPSGD(mechanism.clip_norm, mechanism.noise_multiplier, mechanism.source)
        self.restrictions = Restrictions(
            dp_sgd=dp_sgd if mechanism.for_samples else None,
            isolates_clients=isolates_clients,
            answers_polls=False,
            gives_scores=Disclosure.METRICS in disclosed,
            describes_training=mechanism.source != FRESH_NOISE,
        )

    def train(self, inner: Callable[[Cohort], Update], cohort: Cohort) -> Update:
        if not self.mechanism.on_client:  # whatever it makes of the data is clipped afterwards
            return inner(views.PrivateCohort(cohort, cohort.state, cohort.received))
        kind = views.CohortUnderDPSGD if self.mechanism.for_samples else views.NoisedCohort
        first = kind(cohort, _copied(cohort.state), _copied(cohort.received))
        update = inner(first)
        if first.to_replay is None:
            return update
        return inner(kind(cohort, cohort.state, cohort.received, first.to_replay))

    def after_descent(self, descent: Descent, result: Tensor) -> Tensor:
        if self._risk is not None:
            self._risk.attach(descent, result)
        return self.mechanism.applied(descent, result)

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


def _copied(tensors: Tensors) -> Tensors:
    return {name: value.clone() for name, value in tensors.items()}
