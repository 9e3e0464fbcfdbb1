"""A run's privacy: checked for soundness, calibrated, and put into words."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.core.errors import InputError
from fedsim.core.noise import SeededNoise
from fedsim.core.randomness import Integers
from fedsim.data.spec import DataSpec, Scaling
from fedsim.federation.settings import ServerSettings
from fedsim.federation.stages.context import StageContext
from fedsim.federation.stages.privacy import accounting
from fedsim.federation.stages.privacy.accounting import Exposure
from fedsim.federation.stages.privacy.disclosures import Disclosure, from_clients, from_recording
from fedsim.federation.stages.privacy.gate import PrivacyGate
from fedsim.federation.stages.privacy.mechanism import Mechanism, noise_scales
from fedsim.federation.stages.privacy.public_buffers import PublicBuffers
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.federation.stages.recording.settings import RecordSettings
from fedsim.federation.strategy import Federation, Strategy
from fedsim.federation.strategy_kinds import AsyncStrategy, SelectingStrategy

logger = logging.getLogger(__name__)


def _sensitivity(settings: PrivacySettings) -> int:
    """A client that adds its own noise may send any step in the ball, so two differ by 2C."""
    return 2 if (settings.unit, settings.noise_at) == ("client", "client") else 1


def is_amplified(settings: PrivacySettings, server: ServerSettings, has_devices: bool) -> bool:
    """Whether the cohorts are Poisson samples that can be kept secret.

    Devices' times and absences tell who took part, and whether a secure sum is revealed depends on
    the cohort's size.
    """
    is_public = has_devices or server.secure_aggregation
    return settings.noise_at == "server" and server.sampling == "poisson" and not is_public


def exposure_of(rates: NDArray[np.float64], steps: Integers) -> Exposure:
    distinct, groups = np.unique(rates, return_inverse=True)
    most = np.zeros(len(distinct), np.int64)
    np.maximum.at(most, groups, steps)
    return dict(zip(distinct.tolist(), most.tolist(), strict=True))


@dataclass(frozen=True)
class Privacy:
    settings: PrivacySettings
    gate: PrivacyGate
    rates: NDArray[np.float64]
    """For each client, the sampling rate for which amplification is claimed; 1 for none."""
    steps_per_round: Integers
    """Each client's noised steps in a round of its own."""
    sizes: Integers
    planned: Exposure

    @classmethod
    def plan(cls, settings: PrivacySettings, context: StageContext) -> "Privacy":
        evaluator = context.evaluator
        federation, server, rounds = evaluator.federation, evaluator.settings, evaluator.rounds
        on_client, population = settings.noise_at == "client", len(federation.sizes)
        has_devices = context.on_devices or "devices" in context.sections
        amplified = is_amplified(settings, server, has_devices)
        if not on_client and server.quorum > 1:
            raise InputError(
                "server.quorum: with noise at the server every round must count, however few took "
                "part. Leave server.quorum out."
            )
        if not on_client and "compression" in context.sections:
            raise InputError(
                "compression: it would undo the bound on each update that noise at the server "
                'relies on. Set privacy.noise_at = "client", or remove [compression].'
            )
        _refuse_if_unsound(
            evaluator.strategy, federation, on_client, amplified and server.log_clients
        )
        sizes = federation.sizes.numpy()
        rates = np.full(population, federation.cohort_size / population if amplified else 1.0)
        each, counts = np.ones(population, np.int64), np.full(population, rounds)
        if settings.unit == "sample":
            rates = federation.settings.batch_sizes(sizes) / np.maximum(sizes, 1)
            each = federation.settings.steps_of(sizes) * (sizes > 0)
        # Where the cohorts are not known beforehand, a client may be in every one.
        if on_client and not isinstance(evaluator.strategy, AsyncStrategy | SelectingStrategy):
            counts[:] = 0
            for round in range(1, rounds + 1):
                counts[server.cohort(federation.seed, round, population)] += 1
        planned, noise = exposure_of(rates, each * counts), settings.noise_multiplier
        if noise is None:
            assert settings.epsilon is not None
            noise = _sensitivity(settings) * accounting.least_noise_for_all(
                settings.epsilon, planned, settings.delta, settings.accountant
            )
        scales = noise_scales(settings, federation.layout.parameters)
        mechanism = Mechanism.of(settings, noise, scales, context.noise)
        if settings.buffers == "send" and not federation.layout.buffer_names:
            logger.warning("privacy.buffers has no effect: the model has no buffers that change.")
        secret_cohort = amplified and bool(rates[0] < 1)
        withheld = {Disclosure.WORK} if secret_cohort else set()
        disclosed = _disclosures(settings, context) - withheld
        buffers = PublicBuffers.of(evaluator) if settings.buffers == "withhold" else None
        gate = PrivacyGate(mechanism, disclosed, secret_cohort, public_buffers=buffers)
        return cls(settings, gate, rates, each, sizes, planned)

    @property
    def is_seeded(self) -> bool:
        return isinstance(self.mechanism.source, SeededNoise)

    @property
    def rate(self) -> float:
        return float(self.rates.max())

    @property
    def mechanism(self) -> Mechanism:
        return self.gate.mechanism

    @property
    def uncovered(self) -> list[str]:
        return [disclosure.value for disclosure in Disclosure if disclosure in self.gate.disclosed]

    def is_planned(self, exposure: Exposure) -> bool:
        return all(steps <= self.planned[rate] for rate, steps in exposure.items())

    def epsilon(self, exposure: Exposure) -> float:
        """That of the most exposed client."""
        settings = self.settings
        noise = self.mechanism.noise_multiplier / _sensitivity(settings)
        spent = accounting.greatest_epsilon(exposure, noise, settings.delta, settings.accountant)
        if settings.epsilon is not None and self.is_planned(exposure):
            return min(spent, settings.epsilon)  # the noise was set to that on a finer grid
        return spent

    def terms(self) -> dict[str, Any]:
        return {
            "unit": self.settings.unit,
            "noise_at": self.settings.noise_at,
            "noise_multiplier": self.mechanism.noise_multiplier,
            "clip_norm": self.mechanism.clip_norm,
            "rate": self.rate,
            "delta": self.settings.delta,
            "accountant": self.settings.accountant,
            "simulated": self.is_seeded,
            "uncovered": self.uncovered,
        }

    def notes(self) -> dict[str, str]:
        mechanism, settings = self.mechanism, self.settings
        against = (
            "the server too" if mechanism.on_client else "those who see the model, not the server"
        )
        where = (
            "for each sample, by DP-SGD" if mechanism.for_samples else f"at the {settings.noise_at}"
        )
        notes = {
            "privacy": f"clip {mechanism.clip_norm:g}, noise multiplier "
            f"{mechanism.noise_multiplier:g} {where}: against {against}",
            "epsilon": f"{self.epsilon(self.planned):.4g} at delta {settings.delta:g} by the "
            f"end, {'amplified by sampling' if self.rate < 1 else 'not amplified'}"
            + "; the model is not private, since the noise is seeded"
            * self.is_seeded,
            "not covered": "; ".join(self.uncovered),
        }
        withheld = {
            "the training loss": True,
            "the outcome of any stopping test": not mechanism.for_samples,
            "the strategy's logs": not mechanism.on_client,
            "the cohorts' sizes, work and time": self.gate.secret_cohort,
            "the clients' buffers, which the server computes anew": self.gate.public_buffers,
        }
        return notes | {"withheld": "; ".join(what for what, holds in withheld.items() if holds)}


def _disclosures(settings: PrivacySettings, context: StageContext) -> set[Disclosure]:
    evaluator = context.evaluator
    disclosed = from_clients(settings, evaluator.federation.layout, evaluator.reads_client_data)
    if not context.is_spec_public:
        disclosed |= _in_specification(context.spec)
    if evaluator.sharing.keeps and not context.on_devices and settings.unit == "client":
        disclosed.add(Disclosure.KEPT_PARTS)
    if isinstance(record := context.sections.get("record"), RecordSettings):
        disclosed |= from_recording(settings, record.truth)
    return disclosed


def _in_specification(spec: DataSpec) -> set[Disclosure]:
    is_scaled = spec.input_scaling != Scaling(divisor=spec.input_scaling.divisor)
    applies = {
        Disclosure.SCALING: spec.fill or is_scaled or spec.target_scaling != Scaling(),
        Disclosure.VOCABULARY: spec.vocabulary or spec.categories,
    }
    return {disclosure for disclosure, holds in applies.items() if holds}


def _refuse_if_unsound(
    strategy: Strategy, federation: Federation, on_client: bool, tells_cohorts: bool
) -> None:
    if strategy.pools_data:
        raise InputError(
            "privacy: pooled data has no clients to protect. Remove [privacy], or choose another "
            "strategy."
        )
    if isinstance(strategy, SelectingStrategy):
        if type(strategy).poll is not SelectingStrategy.poll:
            raise InputError(
                "privacy: the strategy polls its clients, and no noise covers their answers or the "
                "choice that follows from them. Remove [privacy], or choose another strategy."
            )
        if not on_client:
            raise InputError(
                "privacy.noise_at: noise on the sum does not cover a cohort that the strategy "
                'chooses. Set privacy.noise_at = "client".'
            )
    if not on_client and (strategy.single_updates or strategy.client_state(federation.start)):
        raise InputError(
            "privacy.noise_at: noise on the sum does not cover a strategy that reads single "
            "updates, and would part the server's sums from its clients' state. Set "
            'privacy.noise_at = "client".'
        )
    if tells_cohorts:
        raise InputError(
            "server.log_clients: amplification by sampling needs secret cohorts. Turn this off, "
            'or set server.sampling = "uniform".'
        )
