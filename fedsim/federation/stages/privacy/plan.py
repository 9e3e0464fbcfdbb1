"""A run's privacy: checked for soundness, calibrated, and put into words."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.core.randomness import Integers
from fedsim.data.spec import DataSpec, Scaling
from fedsim.federation.plan import Plan
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.stages.privacy import accounting
from fedsim.federation.stages.privacy.accounting import Exposure
from fedsim.federation.stages.privacy.disclosures import Disclosure, from_clients, from_recording
from fedsim.federation.stages.privacy.mechanism import Mechanism, noise_scales
from fedsim.federation.stages.privacy.public_buffers import PublicBuffers
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.federation.stages.recording.settings import RecordSettings
from fedsim.federation.stages.secure.fixed_point import NARROW
from fedsim.federation.stages.secure.stage import refusal
from fedsim.models.source import ModelSource
from fedsim.training.noise import SeededNoise

logger = logging.getLogger(__name__)

_NOISE_DEVIATIONS = 10


def sensitivity(settings: PrivacySettings) -> int:
    """A client that adds its own noise may send any step in the ball, so two differ by 2C."""
    return 2 if (settings.unit, settings.noise_at) == ("client", "client") else 1


def is_amplified(settings: PrivacySettings, plan: Plan) -> bool:
    """Whether the cohorts are Poisson samples that can be kept secret.

    Devices' times and absences tell who took part, and whether a secure sum is revealed depends on
    the cohort's size.
    """
    is_public = plan.on_devices or "devices" in plan.sections or plan.server.secure_aggregation
    return settings.noise_at == "server" and plan.server.sampling == "poisson" and not is_public


def rounds_of_each(plan: Plan) -> Integers:
    """Where the cohorts are not known beforehand, a client may be in every one."""
    population = len(plan.federation.sizes)
    if not plan.requirements.samples_cohorts:
        return np.full(population, plan.rounds)
    counts = np.zeros(population, np.int64)
    for round in range(1, plan.rounds + 1):
        counts[plan.server.cohort(plan.federation.seed, round, population)] += 1
    return counts


def exposure_of(rates: NDArray[np.float64], steps: Integers) -> Exposure:
    distinct, groups = np.unique(rates, return_inverse=True)
    most = np.zeros(len(distinct), np.int64)
    np.maximum.at(most, groups, steps)
    return dict(zip(distinct.tolist(), most.tolist(), strict=True))


@dataclass(frozen=True)
class PrivacyPlan:
    settings: PrivacySettings
    mechanism: Mechanism
    disclosed: set[Disclosure]
    """All that epsilon does not cover."""
    secret_cohort: bool
    """Whether amplification is claimed, so that the model must not show who took part."""
    public_buffers: PublicBuffers | None
    rates: NDArray[np.float64]
    """For each client, the sampling rate for which amplification is claimed; 1 for none."""
    steps_per_round: Integers
    """Each client's noised steps in a round of its own."""
    sizes: Integers
    planned: Exposure

    @classmethod
    def of(cls, settings: PrivacySettings, plan: Plan, evaluator: Evaluator) -> "PrivacyPlan":
        federation, server = plan.federation, plan.server
        on_client, population = settings.noise_at == "client", len(federation.sizes)
        amplified = is_amplified(settings, plan)
        sizes = federation.sizes.numpy()
        rates = np.full(population, federation.cohort_size / population if amplified else 1.0)
        each = np.ones(population, np.int64)
        if settings.unit == "sample":
            rates = federation.settings.batch_sizes(sizes) / np.maximum(sizes, 1)
            each = federation.settings.steps_of(sizes) * (sizes > 0)
        counts = rounds_of_each(plan) if on_client else np.full(population, plan.rounds)
        planned, noise = exposure_of(rates, each * counts), settings.noise_multiplier
        noise = plan.settled_noise if noise is None else noise
        if noise is None:
            assert settings.epsilon is not None
            noise = sensitivity(settings) * accounting.least_noise_for_all(
                settings.epsilon, planned, settings.delta, settings.accountant
            )
        scales = noise_scales(settings, federation.layout.parameters)
        mechanism = Mechanism.of(settings, noise, scales, plan.noise)
        if on_client and server.secure_aggregation:
            _require_noise_in_range(mechanism)
        if settings.buffers == "send" and not federation.layout.buffer_names:
            logger.warning("privacy.buffers has no effect: the model has no buffers that change.")
        secret_cohort = amplified and bool(rates[0] < 1)
        withheld = {Disclosure.WORK} if secret_cohort else set()
        disclosed = _disclosures(settings, plan, evaluator) - withheld
        buffers = PublicBuffers.of(evaluator) if settings.buffers == "withhold" else None
        return cls(
            settings, mechanism, disclosed, secret_cohort, buffers, rates, each, sizes, planned
        )

    @property
    def is_seeded(self) -> bool:
        return isinstance(self.mechanism.source, SeededNoise)

    @property
    def rate(self) -> float:
        return float(self.rates.max())

    @property
    def uncovered(self) -> list[str]:
        return [disclosure.value for disclosure in Disclosure if disclosure in self.disclosed]

    def is_planned(self, exposure: Exposure) -> bool:
        return all(steps <= self.planned[rate] for rate, steps in exposure.items())

    def epsilon(self, exposure: Exposure) -> float:
        """That of the most exposed client."""
        settings = self.settings
        noise = self.mechanism.noise_multiplier / sensitivity(settings)
        spent = accounting.greatest_epsilon(exposure, noise, settings.delta, settings.accountant)
        if settings.epsilon is not None and self.is_planned(exposure):
            return min(spent, settings.epsilon)  # for which the noise was set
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
            "the cohorts' sizes, work and time": self.secret_cohort,
            "the clients' buffers, which the server computes anew": self.public_buffers,
        }
        return notes | {"withheld": "; ".join(what for what, holds in withheld.items() if holds)}


def _disclosures(settings: PrivacySettings, plan: Plan, evaluator: Evaluator) -> set[Disclosure]:
    disclosed = from_clients(settings, plan.federation.layout, evaluator.reads_client_data)
    if evaluator.held_out:
        disclosed.add(Disclosure.SERVER_SAMPLES)
    if not plan.is_spec_public:
        disclosed |= _in_specification(plan.spec)
    if isinstance(model := plan.sections.get("model"), ModelSource) and model.start_from:
        disclosed.add(Disclosure.WARM_START)
    if plan.sharing.keeps and not plan.on_devices and settings.unit == "client":
        disclosed.add(Disclosure.KEPT_PARTS)
    if isinstance(record := plan.sections.get("record"), RecordSettings):
        disclosed |= from_recording(settings, record.truth)
    return disclosed


def _in_specification(spec: DataSpec) -> set[Disclosure]:
    is_scaled = spec.input_scaling != Scaling(divisor=spec.input_scaling.divisor)
    applies = {
        Disclosure.SCALING: spec.fill or is_scaled or spec.target_scaling != Scaling(),
        Disclosure.VOCABULARY: spec.vocabulary or spec.categories,
    }
    return {disclosure for disclosure, holds in applies.items() if holds}


def _require_noise_in_range(mechanism: Mechanism) -> None:
    if _NOISE_DEVIATIONS * float(mechanism.deviations.max()) > NARROW.largest:
        raise refusal(
            f"the clients' noise could overflow its range of {NARROW.largest:,.0f}",
            "Lower privacy.clip_norm or the noise",
        )
