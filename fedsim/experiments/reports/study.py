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

from fedsim.core.directions import Direction, direction_of, measure_of, sign_of
from fedsim.core.errors import InputError, suggest
from fedsim.core.named_sets import named_scores
from fedsim.core.user_code import LIVE
from fedsim.experiments.reports.labels import metric_label
from fedsim.experiments.reports.options import ReportOptions
from fedsim.experiments.reports.records import SECOND_HALF, Criteria, Record
from fedsim.experiments.run_folder import RunFolder, series
from fedsim.experiments.scenario.sweep import SweepSettings
from fedsim.experiments.sweeps import index

_MAX_PANELS = 4


@dataclass(frozen=True)
class Setting:
    variant: str
    point: dict[str, Any]
    tuned: dict[str, Any]
    runs: list[Record]
    """The setting's runs, one for each seed."""
    counted: list[Record]
    """The runs that completed. An average with an unfinished run would mean nothing."""

    @property
    def names(self) -> list[str]:
        """Its variant, and its value of each key of the grid."""
        return [self.variant, *map(format_value, self.point.values())]

    @property
    def diverged(self) -> int:
        """How many of its runs did."""
        return sum(run.status == "diverged" for run in self.runs)

    def shortfall(self, seeds: int) -> str:
        """What to add to a figure that has only so many of its seeds, or is of a diverged run."""
        if not self.diverged:
            return f" ({seeds} of {len(self.runs)})" if seeds < len(self.runs) else ""
        if len(self.runs) == 1:
            return " (diverged)"
        if seeds + self.diverged == len(self.runs):
            return f" ({self.diverged} of {len(self.runs)} diverged)"
        return f" ({seeds} of {len(self.runs)}; {self.diverged} diverged)"

    def by_seed(self, metric: str) -> dict[int, float]:
        outcomes = {run.seed or 0: run.outcome(metric) for run in self.counted}
        return {seed: value for seed, value in outcomes.items() if value is not None}

    def values(self, metric: str) -> list[float]:
        return list(self.by_seed(metric).values())

    def validation(self) -> tuple[str, float] | None:
        for metric in self.runs[0].criteria:
            if values := self.values(metric):
                return metric, fmean(values)
        return None

    def sort_key(self) -> tuple[int, float]:
        if (found := self.validation()) is None:
            return 0, -math.inf
        metric, value = found
        return len(self.values(metric)), sign_of(self.runs[0].criteria[metric]) * value


@dataclass(frozen=True)
class Study:
    name: str
    folder: Path
    settings: SweepSettings
    candidates: list[list[Setting]]
    """For each compared setting, what was tried in tuning it."""
    is_sweep: bool
    options: ReportOptions

    @classmethod
    def read(cls, folder: Path, options: ReportOptions | None = None) -> "Study":
        options = options or ReportOptions()
        study = (_sweep if (folder / index.NAME).exists() else _run)(folder, options)
        study._check_options()
        choices: dict[str, Any] = {}
        if (metric := options.metric) is not None and [metric] != study.metrics[:1]:
            choices = {"metrics": list(dict.fromkeys([metric, *study.metrics])), "target": None}
        choices |= {} if options.target is None else {"target": options.target}
        settings = study.settings.model_copy(update=choices)
        study = replace(study, settings=settings, candidates=study._ordered())
        if options.target is not None and study.metrics and not study.direction(study.metrics[0]):
            raise InputError(
                f"--target: it is not known which way {study.metrics[0]} is better. Say so with "
                f"--better {measure_of(study.metrics[0])}=higher or =lower."
            )
        return study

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
        usual = [f"{split}_{name}" for name in names] + named_scores(self.logged)
        return [metric for metric in self.settings.metrics or usual if self.has(metric)]

    def direction(self, metric: str) -> Direction | None:
        return direction_of(metric, self.settings.better)

    def has(self, metric: str) -> bool:
        return any(setting.values(metric) for setting in self.compared)

    @cached_property
    def target(self) -> float | None:
        if not self.metrics or self.settings.against or self.metrics[0] not in self.logged:
            return None
        if (direction := self.direction(self.metrics[0])) is None:
            return None
        if self.settings.target is not None:
            return self.settings.target
        finals = [fmean(v) for setting in self.compared if (v := setting.values(self.metrics[0]))]
        rounding = ROUND_FLOOR if direction == "higher" else ROUND_CEILING
        return float(Context(2, rounding).create_decimal(repr(median(finals))))

    def costs_to_target(self, setting: Setting, *costs: str) -> list[float]:
        """For each seed that reaches the target, its cost up to the first evaluation that does."""
        metric, direction = self.metrics[0], self.direction(self.metrics[0])
        assert self.target is not None
        assert direction is not None
        sign, found = sign_of(direction), []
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
        return ", ".join(filter(None, [self.label(setting.variant), rest])) or self.label(self.name)

    def label(self, name: str) -> str:
        """What is printed for a variant or a value."""
        return self.options.labels.get(name, name.removeprefix(LIVE))

    def key_label(self, key: str) -> str:
        labels, short = self.options.labels, self.short(key)
        return labels.get(key, labels.get(short, short))

    def metric_label(self, metric: str) -> str:
        return self.options.labels.get(metric, metric_label(metric))

    def short(self, key: str) -> str:
        """A key without its section, unless another key of the grid would then read the same."""
        section, _, last = key.rpartition(".")
        if last in ("name", "kind"):
            return section
        namesakes = [other for other in self.settings.over if other.rpartition(".")[2] == last]
        return last if set(namesakes) <= {key} else key

    def describe(self, point: dict[str, Any]) -> str:
        return ", ".join(
            text
            if key.endswith((".name", ".kind")) or name in self.options.labels
            else f"{self.key_label(key)} = {text}"
            for key, value in point.items()
            for name in [format_value(value)]
            for text in [self.label(name)]
        )

    def _check_options(self) -> None:
        """A name that matches nothing is a slip of the pen, which must not pass in silence."""
        names = {name for tried in self.candidates for name in tried[0].names} - {""}
        keys = {key for tried in self.candidates for key in tried[0].point | tried[0].tuned}
        labelled = {*names, *keys, *map(self.short, keys), *self.logged, *self.metrics, self.name}
        measured = {*self.logged, *self.metrics}
        for flag, given, known in (
            ("--metric", filter(None, [self.options.metric]), self.logged),
            ("--label", self.options.labels, sorted(labelled)),
            ("--better", self.options.better, sorted({*measured, *map(measure_of, measured)})),
            ("--order", self.options.order, sorted(names | set(map(self.label, names)))),
        ):
            for name in set(given) - set(known):
                raise InputError(f"{flag}: the runs have no '{name}'. {suggest(name, known)}")
        by_name = {self.label(name): name for name in names}
        for name in names - set(by_name.values()):
            raise InputError(
                f"--label: '{name}' and '{by_name[self.label(name)]}' would read the same. Give "
                "each a label of its own."
            )
        counted = [run for setting in self.compared for run in setting.counted]
        tuned = [setting for setting in self.compared if setting.tuned]
        has_results = any(run.status == "completed" for setting in tuned for run in setting.runs)
        if self.settings.tune_by and has_results and not any(s.validation() for s in tuned):
            raise InputError(
                f"sweep.tune_by: no run measured '{self.settings.tune_by}' on validation samples. "
                "Name a metric that they have, and run the sweep again, which keeps its runs."
            )
        if self.options.at == "best" and any(run.best_round is None for run in counted):
            raise InputError(
                "--at best: the best round is chosen on validation samples, never on the test "
                "samples. Run again with data.validation_fraction = 0.1, or use --at last-5."
            )

    def _ordered(self) -> list[list[Setting]]:
        """What `order` names comes first, and the rest stays as the sweep has it."""
        places = {name: place for place, name in enumerate(self.options.order)}
        seen: dict[tuple[int, str], int] = {}

        def rank(tried: list[Setting]) -> list[int]:
            return [
                places.get(name, places.get(self.label(name), len(places) + first))
                for axis, name in enumerate(tried[0].names)
                for first in [seen.setdefault((axis, name), len(seen))]
            ]

        return sorted(self.candidates, key=rank)


def format_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _criteria(settings: SweepSettings) -> Criteria:
    measures = [settings.tune_by] if settings.tune_by else ["accuracy", "loss"]
    metrics = [f"{split}_{m}" for split in ("personal_validation", "validation") for m in measures]
    directions = {metric: direction_of(metric, settings.better) for metric in metrics}
    return {metric: direction for metric, direction in directions.items() if direction}


def _run(folder: Path, options: ReportOptions) -> Study:
    if not RunFolder(folder).manifest.is_file():
        raise InputError(
            f"{folder} holds neither a run nor a sweep. Name the folder that `fedsim run` or "
            "`fedsim sweep` wrote."
        )
    settings = SweepSettings(better=dict(options.better))
    run = replace(Record.read(folder), at=options.at or "last", criteria=_criteria(settings))
    method = Path(run.manifest.get("flower_strategy") or run.scenario["strategy"]["name"]).name
    setting = Setting(method, {}, {}, [run], [run])
    return Study(str(run.manifest["name"]), folder, settings, [[setting]], False, options)


def _sweep(folder: Path, options: ReportOptions) -> Study:
    listed = index.Index.read(folder)
    better = listed.settings.better | dict(options.better)
    settings = listed.settings.model_copy(update={"better": better})
    at, criteria = options.at or (SECOND_HALF if settings.against else "last"), _criteria(settings)
    groups: dict[str, dict[str, Setting]] = defaultdict(dict)
    for cell in listed.cells:
        path = folder / cell.folder
        run = Record(path, "failed" if cell.error else "not begun", cell.seed, cell.error)
        if RunFolder(path).manifest.exists():
            run = Record.read(path, cell.error)
        run = run.within(settings.budget) if settings.budget else run
        run = replace(run, at=at, criteria=criteria)
        if run.changes and run.status != "diverged":  # it was resumed on its own
            run = replace(run, status="edited", error=run.changes)
        empty = Setting(cell.variant, cell.point, cell.tuned, [], [])
        setting = groups[repr((cell.variant, cell.point))].setdefault(repr(cell.tuned), empty)
        setting.runs.append(run)
        setting.counted.extend([run] if run.status == "completed" else [])
    candidates = [list(tried.values()) for tried in groups.values()]
    return Study(listed.name, folder, settings, candidates, True, options)
