"""What a report reads of one run. The folder is untrusted, so none of its code is run."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from fedsim.core.directions import Direction, sign_of
from fedsim.core.errors import abridge
from fedsim.experiments.run_folder import RunFolder, is_number, series

SECOND_HALF = "second-half"
Criteria = dict[str, Direction]
"""Tuning and the choice of a best round go by the first of these metrics that was logged."""


@dataclass(frozen=True)
class Record:
    folder: Path
    status: str
    seed: int | None = None
    error: str | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    scenario: dict[str, Any] = field(default_factory=dict)
    manifest: dict[str, Any] = field(default_factory=dict)
    at: str = "last"
    """Where it is scored: "last", "best", "last-N" or `SECOND_HALF`."""
    criteria: Criteria = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, error: str | None = None) -> "Record":
        folder = RunFolder.existing(path, may_be_an_apps=True)
        summary = folder.read_summary()
        scenario, status = folder.read_scenario(), folder.status()
        rows = [row | _counts(row) for row in folder.read_metrics()]
        if status == "diverged":
            kept = summary.get("rounds", len(rows) - 1)  # its model may be from before the last row
            rows = [row for row in rows if row["round"] <= kept] or rows
        status = "failed" if error and status == "running" else status
        manifest = folder.read_json(folder.manifest)
        return cls(path, status, scenario.get("seed"), error, rows, summary, scenario, manifest)

    def within(self, budget: int) -> "Record":
        """As far as so many gradient evaluations took it, without what was measured at its end."""
        is_uncounted = "privacy" in self.summary and "gradient_evaluations" not in self.logged
        if is_uncounted and self.status == "completed":
            error = "A private run with secret cohorts counts no work, so no budget applies to it."
            return replace(self, status="not comparable", error=error)
        spent = self.cumulative_cost("gradient_evaluations")
        rows = [row for row in self.rows if spent[row["round"]] <= budget]
        while rows and not any(key.endswith("_loss") for key in rows[-1].keys() - {"local_loss"}):
            rows.pop()
        return replace(self, rows=rows, summary={})

    @cached_property
    def population(self) -> dict[str, Any]:
        folder = RunFolder(self.folder)
        is_known = self.summary and folder.population.exists()
        return folder.read_json(folder.population) if is_known else {}

    @property
    def changes(self) -> str:
        """A sentence for each edit of the run's files between two rounds."""
        return " ".join(
            f"After round {change['after_round']}, {abridge(change['files'])} changed."
            for change in self.manifest.get("changes", [])
        )

    @cached_property
    def logged(self) -> list[str]:
        keys = (key for row in self.rows for key, value in row.items() if is_number(value))
        return list(dict.fromkeys(keys))

    def cumulative_cost(self, *costs: str) -> dict[int, float]:
        """The summed `costs` by the end of each round. With none, the number of rounds."""
        rounds = [row["round"] for row in self.rows]
        each = (sum(row.get(cost) or 0 for cost in costs) for row in self.rows)
        return dict(zip(rounds, accumulate(each) if costs else rounds, strict=True))

    @cached_property
    def best_round(self) -> int | None:
        """On the validation samples. Of equally good rounds, the first."""
        for metric, direction in self.criteria.items():
            if values := series(self.rows, metric):
                return max(values, key=lambda round: sign_of(direction) * values[round])
        return None

    @property
    def kept_round(self) -> int | None:
        """With `server.keep_best`, the round whose model the run ended with."""
        keeps_best = self.scenario.get("server", {}).get("keep_best")
        return self.summary.get("best_round") if keeps_best else None

    def outcome(self, metric: str) -> float | None:
        """The metric's value where the run is scored."""
        if metric == "epsilon" and "privacy" in self.summary:  # that of every round begun
            return math.inf if self.summary["epsilon"] is None else float(self.summary["epsilon"])
        if by_round := series(self.rows, metric):
            if self.at == "best":
                return None if self.best_round is None else by_round.get(self.best_round)
            if self.at == "last" and self.kept_round is not None:
                return by_round.get(self.kept_round)
            values = [row[metric] for row in self.rows if metric in row]
            last = int(self.at.partition("last-")[2] or 1)
            scored = values[len(values) // 2 if self.at == SECOND_HALF else -last :]
            # An earlier round must not stand in for a value that was not finite.
            return fmean(scored) if all(map(is_number, scored)) else None
        if self.at not in ("last", SECOND_HALF) and metric != "void_rounds":
            return None  # the summary's figures are of the final model
        figure = (self.summary | self.summary.get("model", {})).get(metric)
        return figure if is_number(figure) else None


def _counts(row: dict[str, Any]) -> dict[str, int]:
    """Lists of clients as numbers that can be drawn."""
    dropped = row.get("dropped", {})
    if not dropped and "simulated_seconds" not in row:
        return {}
    return {f"{why}_clients": len(dropped.get(why, ())) for why in {"late", "offline", *dropped}}
