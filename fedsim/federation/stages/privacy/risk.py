"""The relative entropy between runs on two neighbouring data sets, estimated along one of them.

A round adds 1/2 |Sigma^(-1/2) (step' - step)|^2, where Sigma is the noise's covariance and step'
is what the client would have sent, from the same state, with its other samples. For one gradient
step that is lr/2 |Sigma^(-1/2) (grad f' - grad f)|^2 per unit of time, the bound of Borovykh,
Kantas, Parpas and Pavliotis (arXiv 2302.00766). It is an estimate for one pair, and no guarantee.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.samples import ClientData, Samples, SampleStore
from fedsim.federation.cohort import Descent
from fedsim.federation.rounds import RoundResult
from fedsim.federation.stages.base import StageTerms
from fedsim.federation.stages.privacy.accounting import membership_advantage
from fedsim.federation.stages.privacy.mechanism import Mechanism
from fedsim.federation.stages.privacy.plan import PrivacyPlan
from fedsim.federation.stages.privacy.settings import PrivacySettings

RELATIVE_ENTROPY, _TOTAL = "relative_entropy", "fedsim.risk"


def terms_of(privacy: PrivacyPlan, data: ClientData, test: SampleStore | None) -> StageTerms:
    """The samples that the client has in the neighbouring data set, if there is an estimate."""
    client, rows = privacy.settings.risk_client, privacy.settings.risk_samples
    if client is None:
        return {}
    if client >= len(data.clients) or max(rows) >= data.sizes[client]:
        raise InputError(
            f"privacy.risk_client: there is no client {client} with a sample {max(rows)}. Name "
            "one that exists; both count from 0."
        )
    if test is None or len(test) < len(rows) or not privacy.mechanism.noise_multiplier:
        raise InputError(
            "privacy.risk_client: the estimate needs noise, and test samples to put in place "
            "of the client's. Set privacy.noise_multiplier and data.test_fraction above 0."
        )
    if not isinstance(data.samples, Samples):
        raise InputError(
            "privacy.risk_client: the estimate needs samples that are two tensors in memory. "
            "Set data.in_memory = true, or remove it."
        )
    inputs, targets = test[: len(rows)].whole().map(Tensor.cpu)
    return {"other_inputs": inputs, "other_targets": targets}


@dataclass(frozen=True)
class RiskEstimate:
    mechanism: Mechanism
    settings: PrivacySettings
    terms: StageTerms

    def attach(self, descent: Descent, result: Tensor) -> None:
        """Train the client again on its other samples, and attach the round's share."""
        training, mechanism = descent.training, self.mechanism
        if not descent.can_be_replayed:
            raise InputError(
                "privacy.risk_client: the estimate repeats plain local training of the whole "
                "model, and this strategy trains otherwise. Remove it, or choose another strategy."
            )
        row = np.flatnonzero(training.clients == self.settings.risk_client)
        if not len(row):
            return
        trainer = replace(training.trainer, data=self._neighbour(training.trainer.data))
        tolerance = None if descent.tolerance is None else descent.tolerance[row]
        start, terms = descent.start[row], descent.terms.select(row, descent.start)
        procedure, epochs = descent.procedure, descent.procedure.epochs
        procedure = procedure if epochs is None else replace(procedure, epochs=epochs[row])
        other = training.again(trainer, row).descend(start, terms, tolerance, procedure)
        difference = (mechanism.clip(other - start) - mechanism.clip(result[row] - start)).double()
        deviations = mechanism.deviations.to(difference)
        training.attachments[RELATIVE_ENTROPY] = (difference / deviations).square().sum() / 2

    def _neighbour(self, data: ClientData) -> ClientData:
        neighbour = data.share(np.array([self.settings.risk_client]))
        others = self.terms["other_inputs"], self.terms["other_targets"]
        for own, other in zip(neighbour.samples.in_memory().tensors, others, strict=True):
            own[self.settings.risk_samples] = other.to(own.device)
        return neighbour


def added_up(result: RoundResult) -> RoundResult:
    state, zero = result.state, torch.zeros((), dtype=torch.float64)
    total = state.stages.get(_TOTAL, zero) + result.responses.attachments.get(
        RELATIVE_ENTROPY, zero
    )
    metrics = {
        "risk_relative_entropy": float(total),
        "risk_advantage": membership_advantage(float(total)),
    }
    state = replace(state, stages=state.stages | {_TOTAL: total})
    return replace(result, state=state, metrics=result.metrics | metrics)
