"""Each device's part in the metrics: whether it took part, and how the model did on its samples."""

import logging
from collections.abc import Iterable
from typing import Any

from fedsim.core.errors import abridge
from fedsim.core.tensor_groups import group
from fedsim.federation.messages import ClientRows, Scores
from fedsim.federation.server.evaluator import PERSONAL_PREFIXES
from fedsim.training.tasks import Task

logger = logging.getLogger(__name__)


class DeviceLog:
    def __init__(self, names: list[str], task: Task) -> None:
        self._names, self._task = names, task
        self._last_round: dict[str, Any] = {}
        self._this_round: dict[str, Any] = {}

    def take(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """New entries for the last round's row of the metrics, and for this round's."""
        rows, self._last_round, self._this_round = (self._last_round, self._this_round), {}, {}
        for row in rows:
            if absent := row.get("unevaluated"):
                logger.warning("The pooled metrics lack the samples of %s.", abridge(absent))
        return rows

    def trained(self, clients: Iterable[int]) -> None:
        self._this_round["participants"] = [self._names[client] for client in sorted(clients)]

    def scored(self, scores: dict[int, Scores], is_of_last_round: bool) -> None:
        row = self._last_round if is_of_last_round else self._this_round
        figures = row.setdefault("device_metrics", {})
        for client, splits in sorted(scores.items()):
            figures.setdefault(self._names[client], {}).update(
                (f"{split}_{name}", value)
                for split, totals in splits.items()
                for name, value in self._task.metrics(totals).items()
            )
        row["unevaluated"] = [name for c, name in enumerate(self._names) if c not in scores]

    def scored_clients(self, scores: dict[int, ClientRows]) -> None:
        def totals(own: ClientRows) -> Scores:
            parts = {prefix: group(own, split) for split, prefix in PERSONAL_PREFIXES.items()}
            return {p: {n: float(v) for n, v in part.items()} for p, part in parts.items() if part}

        self.scored({client: totals(own) for client, own in scores.items()}, False)
