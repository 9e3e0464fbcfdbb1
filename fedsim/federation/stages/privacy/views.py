"""The strategy interface under privacy: it hands out nothing that would make epsilon untrue."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.federation.cohort import Cohort, Totals
from fedsim.federation.messages import Report
from fedsim.federation.replies import Replies
from fedsim.federation.stages.privacy.mechanism import NOISE_PURPOSE, Mechanism
from fedsim.federation.strategy import Federation, Server, Tensors
from fedsim.training.batch_loss import LocalBatch
from fedsim.training.local_training import Procedure
from fedsim.training.objective import Terms

STEP = "delta"


def _tells_the_cohort(what: str) -> InputError:
    return InputError(
        f"server.sampling: the strategy uses {what}, and amplification by Poisson sampling needs "
        'a cohort that is secret from it. Do without that, or set server.sampling = "uniform".'
    )


def _apart_from_the_noise(purpose: str) -> str:
    """A strategy that happens to ask for the noise's own numbers could cancel it."""
    return f"the strategy's {purpose}" if purpose == NOISE_PURPOSE else purpose


class PrivateCohort(Cohort):
    def __init__(self, cohort: Cohort, state: Tensors, received: Tensors) -> None:
        super().__init__(cohort._training, state, received, cohort._after_descent)

    def normal(self, purpose: str) -> Tensor:
        return super().normal(_apart_from_the_noise(purpose))


class NoisedCohort(PrivateCohort):
    """With noise on the client, the data reaches the strategy only as one noised model.

    All that it sends, keeps and logs is then a function of that model, and so is covered.
    """

    def __init__(
        self,
        cohort: Cohort,
        state: Tensors,
        received: Tensors,
        result: Tensor | None = None,
    ) -> None:
        """With `result`, a replay: `descend` returns that, and touches no data."""
        super().__init__(cohort, state, received)
        self._result = result
        self._has_descended = self._has_stopping_test = False
        self.to_replay: Tensor | None = None
        """The noised model, if a function of the strategy saw the data or the steps before it."""

    @property
    def steps(self) -> Tensor:
        if self._has_stopping_test:
            raise self._uncovered("reads cohort.steps after a stopping test or a loop of its own")
        return super().steps if self._has_descended else torch.zeros_like(super().steps)

    def gradient(self, at: Tensor) -> Tensor:
        raise self._uncovered("takes gradients outside local training")

    def loss(self, at: Tensor, buffers: Tensor | None = None) -> Tensor:
        raise self._uncovered("reads its clients' losses")

    def evaluate(
        self, at: Tensor, function: Callable[[LocalBatch], Totals], buffers: Tensor | None = None
    ) -> Totals:
        raise self._uncovered("evaluates its clients' samples")

    def _descend(
        self, start: Tensor, terms: Terms, tolerance: Tensor | None, procedure: Procedure
    ) -> Tensor:
        if self._has_descended:
            raise self._uncovered("trains more than once a round")
        self._has_descended = True
        self._has_stopping_test = tolerance is not None or procedure.loop is not None
        if self._result is not None:
            # Whatever a penalty notes down, it now notes of the noised model.
            if terms.penalty is not None:
                with torch.enable_grad():
                    terms.penalty(self._result.clone().requires_grad_())
            return self._result
        if procedure.buffers is not None:  # they have no noise, so the strategy must not see them
            procedure = replace(procedure, buffers=procedure.buffers.clone())
        if terms.penalty is None and not procedure.runs_own_code:
            return super()._descend(start, terms, tolerance, procedure)
        # The noise is added to `start`, which the function must not be able to change.
        result = super()._descend(start.clone(), terms, tolerance, procedure)
        self.to_replay = result.clone()
        return result

    def _uncovered(self, what: str) -> InputError:
        return InputError(
            f"privacy.noise_at: with these options the strategy {what}, which the noise on its one "
            "step does not cover. Change its options, or choose another strategy."
        )


class CohortUnderDPSGD(NoisedCohort):
    """The strategy sees the data only through noised gradients, as many as the ledger charged."""

    def _descend(
        self, start: Tensor, terms: Terms, tolerance: Tensor | None, procedure: Procedure
    ) -> Tensor:
        training = self._training
        asked = training.run_of(procedure.epochs).steps
        faults = {
            "trains with a loss, a rule or a loop of its own": procedure.runs_own_code,
            "tests gradients without noise for when to stop (the ADMM methods need criterion = "
            '"estimate")': tolerance is not None and not procedure.estimates,
            "takes more steps than [client] gives": any(
                asked > self.settings.steps_of(training.sizes)
            ),
        }
        for fault, applies in faults.items():
            if applies:
                raise self._uncovered(fault)
        return super()._descend(start, terms, tolerance, procedure)

    def _uncovered(self, what: str) -> InputError:
        return InputError(
            f"privacy.unit: with these options the strategy {what}, which the ledger of DP-SGD "
            "does not cover. Change its options, or choose another strategy."
        )


class PrivateFederation(Federation):
    def generator(self, purpose: str, round: int = 0) -> torch.Generator:
        return super().generator(_apart_from_the_noise(purpose), round)


class ServerOfSecretCohort(Server):
    def __getattribute__(self, name: str) -> Any:
        if name == "clients":
            raise _tells_the_cohort("server.clients")
        return super().__getattribute__(name)


class NoisySum(Replies):
    """The sum of the clipped steps plus noise, over numbers that do not depend on who took part."""

    def __init__(
        self, reports: list[Report], federation: Federation, mechanism: Mechanism, round: int
    ) -> None:
        super().__init__(reports, len(federation.sizes))
        self._cohort_size = federation.cohort_size
        total = super()._weighted(STEP, 1) if self._reports else torch.zeros_like(federation.start)
        self._total = mechanism.noised_sum(total, federation.seed, round)

    def __bool__(self) -> bool:
        return True  # an empty round must look like any other

    def __contains__(self, name: str) -> bool:
        return name == STEP

    def mean(self, name: str) -> Tensor:
        return self._weighted(name, self._cohort_size)

    def _weighted(self, name: str, total: int) -> Tensor:
        if name != STEP:
            raise KeyError(name)
        return self._total / total


class NoisySumOfSecretCohort(NoisySum):
    def __getattribute__(self, name: str) -> Any:
        if name in ("clients", "sizes"):
            raise _tells_the_cohort(f"replies.{name}")
        return super().__getattribute__(name)

    def __len__(self) -> int:
        raise _tells_the_cohort("len(replies)")
