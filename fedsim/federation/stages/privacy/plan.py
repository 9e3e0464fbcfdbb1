"""A run's privacy: checked for soundness, calibrated, and put into words."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.core.errors import InputError, abridge
from fedsim.core.randomness import Integers
from fedsim.data.spec import Scaling
from fedsim.federation.stages.context import StageContext
from fedsim.federation.stages.privacy import accounting
from fedsim.federation.stages.privacy.accounting import Exposure
from fedsim.federation.stages.privacy.batch_counters import is_batch_counter
from fedsim.federation.stages.privacy.disclosures import Disclosure, from_clients, from_recording
from fedsim.federation.stages.privacy.gate import PrivacyGate
from fedsim.federation.stages.privacy.mechanism import Mechanism, noise_scales
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.federation.stages.recording.settings import RecordSettings
from fedsim.federation.strategy import Federation, Strategy
from fedsim.federation.strategy_kinds import AsyncStrategy, SelectingStrategy
from fedsim.training.layout import Layout

logger = logging.getLogger(__name__)


def _sensitivity(settings: PrivacySettings) -> int:
    """A client that adds its own noise may send any step in the ball, so two differ by 2C."""
    return 2 if (settings.unit, settings.noise_at) == ("client", "client") else 1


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
    layout: Layout

    @classmethod
    def plan(cls, settings: PrivacySettings, context: StageContext) -> "Privacy":
        evaluator, spec, on_devices = context.evaluator, context.spec, context.on_devices
        federation, server, rounds = evaluator.federation, evaluator.settings, evaluator.rounds
        on_client, population = settings.noise_at == "client", len(federation.sizes)
        # Devices know the seed, and their times and absences tell who took part.
        # Whether a secure sum is revealed depends on the cohort's size.
        is_public = on_devices or "devices" in context.sections or server.secure_aggregation
        amplified = not on_client and server.sampling == "poisson" and not is_public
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
        mechanism = Mechanism.of(settings, noise, scales, on_devices)
        fitted = spec.kind == "table" or spec.input_scaling != Scaling(
            divisor=spec.input_scaling.divisor
        )
        if settings.buffers == "send" and not federation.layout.buffer_names:
            logger.warning("privacy.buffers has no effect: the model has no buffers that change.")
        disclosed = from_clients(settings, federation.layout, evaluator.reads_client_data)
        disclosed |= {Disclosure.SCALING} if fitted else set()
        disclosed |= {Disclosure.VOCABULARY} if spec.vocabulary else set()
        if isinstance(record := context.sections.get("record"), RecordSettings):
            disclosed |= from_recording(settings, record.truth)
        gate = PrivacyGate(mechanism, disclosed, amplified and bool(rates[0] < 1))
        return cls(settings, gate, rates, each, sizes, planned, federation.layout)

    @property
    def rate(self) -> float:
        return float(self.rates.max())

    @property
    def mechanism(self) -> Mechanism:
        return self.gate.mechanism

    @property
    def uncovered(self) -> list[str]:
        return [disclosure.value for disclosure in Disclosure if disclosure in self.gate.disclosed]

    def epsilon(self, exposure: Exposure) -> float:
        """That of the most exposed client."""
        settings = self.settings
        noise = self.mechanism.noise_multiplier / _sensitivity(settings)
        spent = accounting.greatest_epsilon(exposure, noise, settings.delta, settings.accountant)
        is_planned = all(steps <= self.planned[rate] for rate, steps in exposure.items())
        if settings.epsilon is not None and is_planned:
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
            "simulated": not self.mechanism.secret,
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
            + ("" if mechanism.secret else "; simulated, since the noise is seeded"),
            "not covered": "; ".join(self.uncovered),
        }
        return notes | {"withheld": "; ".join(self._withheld(self.layout))}

    def _withheld(self, layout: Layout) -> Iterator[str]:
        yield "the training loss" + ("" if self.mechanism.on_client else "; the strategy's logs")
        if self.settings.buffers == "send":
            return
        if layout.floats.size:
            yield "float buffers: BatchNorm keeps its first statistics, so prefer GroupNorm"
        counts = not self.gate.secret_cohort
        if kept := [n for n in layout.integers.names if not (counts and is_batch_counter(n))]:
            yield f"integer buffers, which stay as they began: {abridge(kept, limit=3)}"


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
