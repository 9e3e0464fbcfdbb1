"""A device's own privacy ledger, over all its runs. A round is on disk before it is trained."""

import json
import math
from bisect import bisect_right
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.core.errors import InputError, RefusalError
from fedsim.core.storage.line_logs import append_entry, whole_lines
from fedsim.federation.stages.privacy.accounting import composed_epsilon
from fedsim.federation.stages.privacy.plan import sensitivity
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.runtimes.superlink.device_settings import DeviceSettings
from fedsim.training.settings import ClientSettings


@dataclass(frozen=True)
class RoundCost:
    """A round as so many steps of the sampled Gaussian mechanism. The default has no noise."""

    unit: str = "client"
    noise: float = 0
    """In units of the sensitivity."""
    rate: float = 1
    steps: int = 1

    @classmethod
    def of(cls, privacy: PrivacySettings | None, client: ClientSettings, size: int) -> "RoundCost":
        """Only noise that the device adds counts: it cannot know what the server does."""
        if privacy is None or privacy.noise_at != "client" or not privacy.noise_multiplier:
            return cls()
        noise, sizes = privacy.noise_multiplier / sensitivity(privacy), np.array([size])
        if privacy.unit == "client":
            return cls("client", noise)
        rate = float(client.batch_sizes(sizes)[0] / size)
        return cls("sample", noise, rate, int(client.steps_of(sizes)[0]))

    def protects(self, unit: str) -> bool:
        """What hides all of a device's data also hides each sample."""
        return self.noise > 0 and self.unit in (unit, "client")


def epsilon_of(rounds: Counter[RoundCost], unit: str, delta: float) -> float:
    if not all(cost.protects(unit) for cost in rounds):
        return math.inf
    return composed_epsilon([(c.rate, c.noise, c.steps * n) for c, n in rounds.items()], delta)


class DeviceLedger:
    def __init__(self, state: Path) -> None:
        self._path, self._rounds = state / "ledger.jsonl", Counter[RoundCost]()
        self.last_rounds: dict[str, int] = {}
        """For each run, the last that was charged."""
        with whole_lines(self._path) as lines:
            try:
                for line in lines:
                    self._count(json.loads(line))
            except (ValueError, TypeError, KeyError) as error:
                raise InputError(f"{self._path} is damaged. Restore it from a copy.") from error

    def epsilon(self, terms: DeviceSettings, cost: RoundCost | None = None, more: int = 0) -> float:
        """What is spent; or would be, after so many `more` rounds of this cost."""
        rounds = self._rounds + Counter({cost: more} if cost else {})
        return epsilon_of(rounds, terms.privacy_unit, terms.delta)

    def rounds_left(self, terms: DeviceSettings, cost: RoundCost, wanted: int) -> int:
        if (most := terms.max_epsilon) is None:
            return wanted
        return bisect_right(range(1, wanted + 1), most, key=lambda n: self.epsilon(terms, cost, n))

    def require_room(self, terms: DeviceSettings, cost: RoundCost) -> None:
        if (
            terms.max_epsilon is None
            or (after := self.epsilon(terms, cost, 1)) <= terms.max_epsilon
        ):
            return
        budget = f"its owner's max_epsilon of {terms.max_epsilon:g}"
        if not cost.protects(terms.privacy_unit):
            raise RefusalError(
                f"{budget} needs noise on the client that protects each {terms.privacy_unit}. Set "
                "that in [privacy]"
            )
        if math.isinf(after):
            raise RefusalError(
                f"an earlier run did not protect each {terms.privacy_unit}, so {budget} is spent. "
                f"For new data, its owner can move state/{self._path.name} away and restart it"
            )
        raise RefusalError(f"a round would take its epsilon to {after:.4g}, past {budget}")

    def charge(self, terms: DeviceSettings, cost: RoundCost, run: str, round: int) -> None:
        """Every attempt is charged, since each has new noise. Without noise, one line says all."""
        self.require_room(terms, cost)
        if cost.noise or cost not in self._rounds:
            append_entry(self._path, entry := {"run": run, "round": round, "cost": asdict(cost)})
            self._count(entry)

    def _count(self, entry: dict[str, Any]) -> None:
        self._rounds[RoundCost(**entry["cost"])] += 1
        self.last_rounds[entry["run"]] = entry["round"]
