"""The privacy ledger: a line for each round, on disk before the round begins, and never undone."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.core.storage.atomic import write_atomically
from fedsim.data.tables.writer import to_csv
from fedsim.federation.rounds import RoundResult
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.privacy.accounting import Exposure
from fedsim.federation.stages.privacy.plan import Privacy, exposure_of


class Ledger(Stage):
    """With seeded noise a replayed round tells nothing new, and is charged once.

    Secret noise is drawn afresh, so every attempt is charged, whether or not its result is used.
    """

    occasional_metrics = ("epsilon", "secret_noise")

    def __init__(self, privacy: Privacy) -> None:
        self._privacy = privacy

    def notes(self) -> dict[str, str]:
        return self._privacy.notes()

    def open(self, folder: Path) -> None:
        self._path = path = folder / "ledger.jsonl"
        self._steps = np.zeros(len(self._privacy.rates), np.int64)
        self._exposures: list[Exposure] = [{}]  # after each round
        text = path.read_text() if path.exists() else ""
        whole = text[: text.rfind("\n") + 1]  # a line cut short is of a round that never began
        for line in whole.splitlines():
            self._count(self._read(line))
        if whole != text:
            write_atomically(path, whole)

    def begin_round(self, round: int, clients: Integers) -> None:
        mechanism = self._privacy.mechanism
        if round < len(self._exposures) and not mechanism.secret:
            return
        if round > len(self._exposures):
            raise InputError(
                f"{self._path} lacks round {len(self._exposures)}. Restore it from a copy."
            )
        entry = {
            "round": round,
            "noise_multiplier": mechanism.noise_multiplier,
            "rate": self._privacy.rate,
        }
        charged: dict[str, Any] = entry | (
            {"clients": clients.tolist()} if mechanism.on_client else {}
        )
        with self._path.open("a") as file:
            file.write(json.dumps(charged) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._count(charged)

    def end_round(self, result: RoundResult) -> RoundResult:
        if not result.schedule.evaluates:
            return result
        spent = {"epsilon": self._privacy.epsilon(self._exposures[result.schedule.round])}
        secret = {"secret_noise": True} if self._privacy.mechanism.secret else {}
        return replace(result, metrics=result.metrics | spent | secret)

    def summary(self) -> dict[str, Any]:
        """What was spent on every round that was ever begun."""
        privacy = self._privacy
        if privacy.mechanism.for_samples:
            write_atomically(self._path.with_name("client-epsilons.csv"), to_csv(self._by_client()))
        return {"epsilon": privacy.epsilon(self._exposures[-1]), "privacy": privacy.terms()}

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

    def _count(self, entry: dict[str, Any]) -> None:
        privacy = self._privacy
        # Noise at the server exposes all clients alike, so the first stands for them.
        clients = np.array(entry.get("clients", [0]), np.int64)
        np.add.at(self._steps, clients, privacy.steps_per_round[clients])
        exposure = dict(self._exposures[-1])
        for rate, steps in exposure_of(privacy.rates[clients], self._steps[clients]).items():
            exposure[rate] = max(steps, exposure.get(rate, 0))
        if entry["round"] == len(self._exposures):
            self._exposures.append(exposure)
        else:
            self._exposures[-1] = exposure
