"""A run, or a sweep's runs grouped into the settings that it compares."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any

from fedsim.core.errors import InputError, suggest
from fedsim.experiments.reports.records import Record
from fedsim.experiments.run_folder import RunFolder, series
from fedsim.experiments.scenario.sweep import SweepSettings
from fedsim.experiments.sweeps import index

_MAX_PANELS = 4
_SCORES = frozenset({"auc", "auroc", "f1", "precision", "recall", "iou", "dice", "r2", "score"})


def higher_is_better(metric: str) -> bool:
    """Any other metric, a user's own included, is taken for an error."""
    return "accuracy" in metric or not _SCORES.isdisjoint(metric.lower().split("_"))


@dataclass(frozen=True)
class Setting:
    variant: str
    point: dict[str, Any]
    tuned: dict[str, Any]
    runs: list[Record]
    """The setting's runs, one for each seed."""
    counted: list[Record]
    """The runs that completed. An average with an unfinished run would mean nothing."""

    def values(self, metric: str, tail_mean: bool = False) -> list[float]:
        return [v for run in self.counted if (v := run.outcome(metric, tail_mean)) is not None]

    def validation(self) -> tuple[str, float] | None:
        splits = "personal_validation", "validation"
        for metric in (f"{split}_{name}" for split in splits for name in ("accuracy", "loss")):
            if values := self.values(metric):
                return metric, fmean(values)
        return None

    def sort_key(self) -> tuple[int, float]:
        metric, value = self.validation() or ("", math.inf)
        return len(self.counted), value if higher_is_better(metric) else -value


@dataclass(frozen=True)
class Study:
    name: str
    folder: Path
    settings: SweepSettings
    candidates: list[list[Setting]]
    """For each compared setting, what was tried in tuning it."""
    is_sweep: bool

    @classmethod
    def read(cls, folder: Path, metric: str | None = None, target: float | None = None) -> "Study":
        study = _sweep(folder) if (folder / index.NAME).exists() else _run(folder)
        if metric is not None and metric not in study.logged:
            raise InputError(f"--metric: no run logged '{metric}'. {suggest(metric, study.logged)}")
        if target is not None and not math.isfinite(target):
            raise InputError("--target: give a finite number.")
        choices: dict[str, Any] = {}
        if metric is not None and [metric] != study.metrics[:1]:
            choices = {"metrics": list(dict.fromkeys([metric, *study.metrics])), "target": None}
        choices |= {} if target is None else {"target": target}
        return replace(study, settings=study.settings.model_copy(update=choices))

    @cached_property
    def compared(self) -> list[Setting]:
        """Each setting's best candidate: by completed seeds, then by validation, never by test."""
        return [max(tried, key=Setting.sort_key) for tried in self.candidates]

    @property
    def runs(self) -> list[Record]:
        return [run for tried in self.candidates for setting in tried for run in setting.runs]

    @cached_property
    def logged(self) -> list[str]:
        counted = (run for setting in self.compared for run in setting.counted)
        return list(dict.fromkeys(key for run in counted for key in run.logged))

    @cached_property
    def metrics(self) -> list[str]:
        splits = (s for s in ("test", "validation", "train") if f"{s}_loss" in self.logged)
        has_parts = any(re.fullmatch("personal_[a-z]+_worst_tenth", key) for key in self.logged)
        split = "personal" if has_parts else next(splits, "local")
        names = ("perplexity", "accuracy", "auc", "f1", "rmse", "loss")
        usual = [f"{split}_{name}" for name in names]
        return [metric for metric in self.settings.metrics or usual if self.has(metric)]

    def has(self, metric: str) -> bool:
        return any(setting.values(metric) for setting in self.compared)

    def values(self, setting: Setting, metric: str) -> list[float]:
        return setting.values(metric, tail_mean=self.settings.against is not None)

    @cached_property
    def target(self) -> float | None:
        if not self.metrics or self.settings.against or self.metrics[0] not in self.logged:
            return None
        if self.settings.target is not None:
            return self.settings.target
        finals = [fmean(v) for setting in self.compared if (v := setting.values(self.metrics[0]))]
        rounding = ROUND_FLOOR if higher_is_better(self.metrics[0]) else ROUND_CEILING
        return float(Context(2, rounding).create_decimal(repr(median(finals))))

    def costs_to_target(self, setting: Setting, *costs: str) -> list[float]:
        """For each seed that reaches the target, its cost up to the first evaluation that does."""
        assert self.target is not None
        metric, found = self.metrics[0], []
        sign = 1 if higher_is_better(metric) else -1
        for run in setting.counted:
            there = (
                r for r, v in series(run.rows, metric).items() if sign * v >= sign * self.target
            )
            if (first := next(there, None)) is not None:
                found.append(run.cumulative_cost(*costs)[first])
        return found

    @cached_property
    def facet(self) -> str | None:
        """The key whose values get a panel each: the last, if lines remain and it has few."""
        over = self.settings.over
        keys = [key for key in over if key != self.settings.against]
        several = len(keys) + bool(self.settings.variants) > 1
        suitable = (k for k in keys[::-1] if k != "strategy.name" and len(over[k]) <= _MAX_PANELS)
        return next(suitable, None) if several else None

    @cached_property
    def panels(self) -> dict[str, list[Setting]]:
        panels = defaultdict(list)
        for setting in self.compared:
            facet = self.facet
            panels[self.describe({facet: setting.point[facet]}) if facet else ""].append(setting)
        return dict(panels)

    def line(self, setting: Setting) -> str:
        """What sets a setting apart within its panel."""
        apart = (self.facet, self.settings.against)
        rest = self.describe({k: v for k, v in setting.point.items() if k not in apart})
        return ", ".join(filter(None, [setting.variant, rest])) or self.name

    def short(self, key: str) -> str:
        """A key without its section, unless another key of the grid would then read the same."""
        section, _, last = key.rpartition(".")
        if last in ("name", "kind"):
            return section
        namesakes = [other for other in self.settings.over if other.rpartition(".")[2] == last]
        return last if set(namesakes) <= {key} else key

    def describe(self, point: dict[str, Any]) -> str:
        return ", ".join(
            format_value(value)
            if key.endswith((".name", ".kind"))
            else f"{self.short(key)} = {format_value(value)}"
            for key, value in point.items()
        )


def format_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _run(folder: Path) -> Study:
    if not RunFolder(folder).manifest.is_file():
        raise InputError(
            f"{folder} holds neither a run nor a sweep. Name the folder that `fedsim run` or "
            "`fedsim sweep` wrote."
        )
    run = Record.read(folder)
    method = Path(run.scenario["strategy"]["name"]).name
    setting = Setting(method, {}, {}, [run], [run])
    return Study(str(run.manifest["name"]), folder, SweepSettings(), [[setting]], False)


def _sweep(folder: Path) -> Study:
    listed = index.Index.read(folder)
    groups: dict[str, dict[str, Setting]] = defaultdict(dict)
    for cell in listed.cells:
        path = folder / cell.folder
        run = Record(path, "failed" if cell.error else "not begun", cell.seed, cell.error)
        if RunFolder(path).manifest.exists():
            run = Record.read(path, cell.error)
        run = run.within(listed.settings.budget) if listed.settings.budget else run
        if run.changes:  # it was resumed on its own
            run = replace(run, status="edited", error=run.changes)
        empty = Setting(cell.variant, cell.point, cell.tuned, [], [])
        setting = groups[repr((cell.variant, cell.point))].setdefault(repr(cell.tuned), empty)
        setting.runs.append(run)
        setting.counted.extend([run] if run.status == "completed" else [])
    candidates = [list(tried.values()) for tried in groups.values()]
    return Study(listed.name, folder, listed.settings, candidates, True)
