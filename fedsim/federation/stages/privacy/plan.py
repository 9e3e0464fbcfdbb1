"""A run's privacy: checked for soundness, calibrated, and put into words."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.core.errors import InputError, abridge
from fedsim.data.spec import Scaling
from fedsim.federation.stages.context import StageContext
from fedsim.federation.stages.privacy import accounting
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

# A client that adds its own noise may send any step in the ball, so two differ by its diameter.
_CLIENT_SENSITIVITY = 2


@dataclass(frozen=True)
class Privacy:
    settings: PrivacySettings
    gate: PrivacyGate
    rate: float
    """The sampling rate for which amplification is claimed; 1 for none."""
    planned_steps: int
    layout: Layout

    @classmethod
    def plan(cls, settings: PrivacySettings, context: StageContext) -> "Privacy":
        evaluator, spec, on_devices = context.evaluator, context.spec, context.on_devices
        federation, server, rounds = evaluator.federation, evaluator.settings, evaluator.rounds
        on_client, population = settings.noise_at == "client", len(federation.sizes)
        # Devices know the seed, and their times and absences tell who took part.
        is_public = on_devices or "devices" in context.sections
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
        rate, steps = federation.cohort_size / population if amplified else 1.0, rounds
        # Where the cohorts are not known beforehand, a client may be in every one.
        if on_client and not isinstance(evaluator.strategy, AsyncStrategy | SelectingStrategy):
            counts = np.zeros(population, np.int64)
            for round in range(1, rounds + 1):
                counts[server.cohort(federation.seed, round, population)] += 1
            steps = int(counts.max())
        noise = settings.noise_multiplier
        if noise is None:
            assert settings.epsilon is not None
            noise = accounting.least_noise(
                settings.epsilon, rate, steps, settings.delta, settings.accountant
            )
            noise *= _CLIENT_SENSITIVITY if on_client else 1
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
        gate = PrivacyGate(mechanism, disclosed, rate < 1)
        return cls(settings, gate, rate, steps, federation.layout)

    @property
    def mechanism(self) -> Mechanism:
        return self.gate.mechanism

    @property
    def uncovered(self) -> list[str]:
        return [disclosure.value for disclosure in Disclosure if disclosure in self.gate.disclosed]

    def epsilon(self, steps: int) -> float:
        """After `steps` rounds; with noise on the client, after that many participations."""
        noise = self.mechanism.noise_multiplier / (
            _CLIENT_SENSITIVITY if self.mechanism.on_client else 1
        )
        settings = self.settings
        spent = accounting.epsilon(self.rate, noise, steps, settings.delta, settings.accountant)
        if settings.epsilon is not None and steps <= self.planned_steps:
            return min(spent, settings.epsilon)  # the noise was set to that on a finer grid
        return spent

    def terms(self) -> dict[str, Any]:
        return {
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
        notes = {
            "privacy": f"clip {mechanism.clip_norm:g}, noise multiplier "
            f"{mechanism.noise_multiplier:g} at the {settings.noise_at}: against {against}",
            "epsilon": f"{self.epsilon(self.planned_steps):.4g} at delta {settings.delta:g} by the "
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
