"""The privacy ledger: a line for each round, on disk before the round begins, and never undone."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.core.errors import InputError, RunError
from fedsim.core.randomness import Integers
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.line_logs import append_entry, whole_lines
from fedsim.data.tables.writer import to_csv
from fedsim.federation.stages.privacy.accounting import Exposure
from fedsim.federation.stages.privacy.plan import PrivacyPlan, exposure_of
from fedsim.training.noise import FRESH_NOISE, SecretNoise


class BudgetSpentError(RunError):
    """Another round would pass `privacy.epsilon`."""


def charged_noise(path: Path) -> float | None:
    """The noise multiplier of a ledger's first round, if that can be read."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        return float(json.loads(file.readline())["noise_multiplier"])
    return None


class Ledger:
    """A round that is replayed with the same noise tells nothing new, and is charged once.

    With other noise, as on devices, every attempt is charged, whether or not its result is used.
    """

    def __init__(self, privacy: PrivacyPlan) -> None:
        self._privacy = privacy
        source = privacy.mechanism.source
        self._fingerprint = source.fingerprint if isinstance(source, SecretNoise) else None

    def open(self, folder: Path) -> None:
        self._path = path = folder / "ledger.jsonl"
        self._steps = np.zeros(len(self._privacy.rates), np.int64)
        self._exposures: list[Exposure] = [{}]  # after each round
        self._replayable: set[int] = set()
        with whole_lines(path) as lines:
            for line in lines:
                self._count(self._read(line))

    def charge(self, round: int, clients: Integers) -> None:
        """Before these clients are given their work."""
        mechanism = self._privacy.mechanism
        if round in self._replayable:
            return
        if round > len(self._exposures):
            raise InputError(
                f"{self._path} lacks round {len(self._exposures)}. Restore it from a copy."
            )
        entry: dict[str, Any] = {
            "round": round,
            "noise_multiplier": mechanism.noise_multiplier,
            "rate": self._privacy.rate,
        }
        entry |= {"clients": clients.tolist()} if mechanism.on_client else {}
        entry |= {"key_fingerprint": self._fingerprint} if self._fingerprint else {}
        self._require_budget(entry)
        append_entry(self._path, entry)
        self._count(entry)

    def spent(self, round: int) -> dict[str, Any]:
        """The metrics of the model after this round."""
        return self._spent(self._exposures[round])

    def summary(self) -> dict[str, Any]:
        """What was spent on every round that was ever begun."""
        privacy = self._privacy
        if privacy.mechanism.for_samples:
            write_atomically(self._path.with_name("client-epsilons.csv"), to_csv(self._by_client()))
        return self._spent(self._exposures[-1]) | {"privacy": privacy.terms()}

    def _spent(self, exposure: Exposure) -> dict[str, Any]:
        secret = {} if self._privacy.is_seeded else {"secret_noise": True}
        return {"epsilon": self._privacy.epsilon(exposure)} | secret

    def _by_client(self) -> Iterator[dict[str, float]]:
        privacy = self._privacy
        epsilon = cache(lambda rate, steps: privacy.epsilon({rate: steps}))
        columns = privacy.sizes.tolist(), privacy.rates.tolist(), self._steps.tolist()
        for client, (samples, rate, steps) in enumerate(zip(*columns, strict=True)):
            spent = {"rate": rate, "steps": steps, "epsilon": epsilon(rate, steps)}
            yield {"client": client, "samples": samples} | spent

    def _read(self, line: str) -> dict[str, Any]:
        try:
            entry = dict(json.loads(line))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self._path} is damaged. Restore it from a copy.") from error
        if entry.get("noise_multiplier") != self._privacy.mechanism.noise_multiplier:
            raise InputError(
                "rounds: the noise was set to reach privacy.epsilon in the rounds first planned. "
                "Keep those, or start a new run."
            )
        return entry

    def _require_budget(self, entry: dict[str, Any]) -> None:
        privacy, target = self._privacy, self._privacy.settings.epsilon
        if target is None:
            return
        _, exposure = self._after(entry)
        if privacy.is_planned(exposure):
            return
        if (spent := privacy.epsilon(exposure)) > target:
            raise BudgetSpentError(
                f"Round {entry['round']} would take epsilon to {spent:.4g}, past privacy.epsilon "
                f"= {target:g}, because rounds that were tried again are charged again."
            )

    def _after(self, entry: dict[str, Any]) -> tuple[Integers, Exposure]:
        """The clients that an entry charges, and the exposure with it."""
        privacy = self._privacy
        # Noise at the server exposes all clients alike, so the first stands for them.
        clients = np.array(entry.get("clients", [0]), np.int64)
        steps = self._steps[clients] + privacy.steps_per_round[clients]
        exposure = dict(self._exposures[-1])
        for rate, most in exposure_of(privacy.rates[clients], steps).items():
            exposure[rate] = max(most, exposure.get(rate, 0))
        return clients, exposure

    def _count(self, entry: dict[str, Any]) -> None:
        clients, exposure = self._after(entry)
        self._steps[clients] += self._privacy.steps_per_round[clients]
        if entry["round"] == len(self._exposures):
            self._exposures.append(exposure)
        else:  # the model of that round, and of each after it, now has this attempt behind it too
            count = len(self._exposures) - entry["round"]
            self._exposures[entry["round"] :] = [exposure] * count
        is_repeatable = self._privacy.mechanism.source != FRESH_NOISE
        if is_repeatable and entry.get("key_fingerprint") == self._fingerprint:
            self._replayable.add(entry["round"])
