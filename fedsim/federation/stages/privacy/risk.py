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
from fedsim.federation.rounds import RoundResult
from fedsim.federation.stages.base import Descent, Stage
from fedsim.federation.stages.privacy.accounting import membership_advantage
from fedsim.federation.stages.privacy.mechanism import Mechanism

RELATIVE_ENTROPY, _TOTAL = "relative_entropy", "fedsim.risk"


@dataclass(frozen=True)
class RiskEstimate(Stage):
    mechanism: Mechanism
    neighbour: ClientData
    """The one client, with its other samples."""

    @classmethod
    def of(
        cls,
        mechanism: Mechanism,
        data: ClientData,
        client: int,
        rows: list[int],
        test: SampleStore | None,
    ) -> "RiskEstimate":
        if client >= len(data.clients) or max(rows) >= data.sizes[client]:
            raise InputError(
                f"privacy.risk_client: there is no client {client} with a sample {max(rows)}. Name "
                "one that exists; both count from 0."
            )
        if test is None or len(test) < len(rows) or not mechanism.noise_multiplier:
            raise InputError(
                "privacy.risk_client: the estimate needs noise, and test samples to put in place "
                "of the client's. Set privacy.noise_multiplier and data.test_fraction above 0."
            )
        neighbour = data.share(np.array([client]))
        if not isinstance(samples := neighbour.samples, Samples):
            raise InputError(
                "privacy.risk_client: the estimate needs samples that are two tensors in memory. "
                "Set data.in_memory = true, or remove it."
            )
        for own, other in zip(samples.tensors, test[: len(rows)].whole(), strict=True):
            own[rows] = other.cpu()
        return cls(mechanism, neighbour)

    def after_descent(self, descent: Descent, result: Tensor) -> Tensor:
        training, mechanism = descent.training, self.mechanism
        if not descent.can_be_replayed:
            raise InputError(
                "privacy.risk_client: the estimate repeats plain local training of the whole "
                "model, and this strategy trains otherwise. Remove it, or choose another strategy."
            )
        row = np.flatnonzero(training.clients == self.neighbour.clients[0])
        if len(row):
            trainer = replace(training.trainer, data=self.neighbour.to(training.trainer.device))
            tolerance = None if descent.tolerance is None else descent.tolerance[row]
            start, terms = descent.start[row], descent.terms.select(row, descent.start)
            procedure, epochs = descent.procedure, descent.procedure.epochs
            procedure = procedure if epochs is None else replace(procedure, epochs=epochs[row])
            other = training.again(trainer, row).descend(start, terms, tolerance, procedure)
            difference = (
                mechanism.clip(other - start) - mechanism.clip(result[row] - start)
            ).double()
            deviations = mechanism.deviations.to(difference)
            training.attachments[RELATIVE_ENTROPY] = (difference / deviations).square().sum() / 2
        return result

    def end_round(self, result: RoundResult) -> RoundResult:
        state, zero = result.state, torch.zeros((), dtype=torch.float64)
        added = result.responses.attachments.get(RELATIVE_ENTROPY, zero)
        total = state.stages.get(_TOTAL, zero) + added
        metrics = {
            "risk_relative_entropy": float(total),
            "risk_advantage": membership_advantage(float(total)),
        }
        state = replace(state, stages=state.stages | {_TOTAL: total})
        return replace(result, state=state, metrics=result.metrics | metrics)
