"""The privacy ledger: a line for each round, on disk before the round begins, and never undone."""

import json
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.core.storage.atomic import write_atomically
from fedsim.federation.rounds import RoundResult
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.privacy.plan import Privacy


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
        self._participations: Counter[int] = Counter()
        self._steps = [0]  # after each round, those of the most exposed client
        text = path.read_text() if path.exists() else ""
        whole = text[: text.rfind("\n") + 1]  # a line cut short is of a round that never began
        for line in whole.splitlines():
            self._count(self._read(line))
        if whole != text:
            write_atomically(path, whole)

    def begin_round(self, round: int, clients: Integers, is_resent: bool = False) -> None:
        mechanism = self._privacy.mechanism
        is_charged = round < len(self._steps) and not mechanism.secret
        if is_charged or (is_resent and not mechanism.on_client):
            return
        if round > len(self._steps):
            raise InputError(
                f"{self._path} lacks round {len(self._steps)}. Restore it from a copy."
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
        spent = {"epsilon": self._privacy.epsilon(self._steps[result.schedule.round])}
        secret = {"secret_noise": True} if self._privacy.mechanism.secret else {}
        return replace(result, metrics=result.metrics | spent | secret)

    def summary(self) -> dict[str, Any]:
        """What was spent on every round that was ever begun."""
        return {"epsilon": self._privacy.epsilon(self._steps[-1]), "privacy": self._privacy.terms()}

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
        steps = self._steps[-1] + 1
        if "clients" in entry:
            self._participations.update(entry["clients"])
            steps = max([self._steps[-1], *(self._participations[c] for c in entry["clients"])])
        if entry["round"] == len(self._steps):
            self._steps.append(steps)
        else:
            self._steps[-1] = steps
