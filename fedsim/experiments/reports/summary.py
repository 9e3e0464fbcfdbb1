"""A study's results in full, with a row for each setting: as text, and as numbers."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from fedsim.core.directions import measure_of
from fedsim.experiments.reports.arrangement import Arrangement
from fedsim.experiments.reports.paired import Difference, paired_difference
from fedsim.experiments.reports.ranking import about_marks, marked
from fedsim.experiments.reports.study import Setting, Study, format_value
from fedsim.experiments.reports.table import ResultTable
from fedsim.experiments.run_folder import series

_OPTIONAL_COLUMNS = ("worst_tenth", "round_seconds")  # left out where a page's width is short


@dataclass(frozen=True)
class FigureColumn:
    key: str
    title: str
    values: list[list[float]]
    """For each setting, the value of each of its seeds."""
    is_count: bool = False
    """Whether it counts rounds or seconds to the target, which a seed may never reach."""

    def text(self, row: int, seeds: int) -> str:
        values = self.values[row]
        if not values:
            return "never" if self.is_count and seeds else "-"
        if math.inf in values:
            return "infinite"
        if self.is_count:
            mean = f"{fmean(values):.3g}" if fmean(values) < 100 else f"{fmean(values):,.0f}"
            return mean + (f" ({len(values)} of {seeds})" if len(values) < seeds else "")
        if len(values) == 1:
            return f"{values[0]:#.4g}"
        mean_value, spread = fmean(values), stdev(values)
        if 1e4 <= abs(mean_value) < 1e7:
            return f"{mean_value:,.0f} ± {spread:,.0f}"
        if not 1e-3 <= abs(mean_value) < 1e4:
            return f"{mean_value:.3e} ± {spread:.1e}"
        decimals = max(0, 3 - math.floor(math.log10(abs(mean_value))))  # log10 may round up to 4
        return f"{mean_value:.{decimals}f} ± {spread:.{decimals}f}"


def columns(study: Study) -> list[FigureColumn]:
    settings, found = study.compared, []
    worst = f"worst_tenth_{measure_of(study.metrics[0])}" if study.metrics else ""
    spread = [f"{metric}_{of}" for metric in study.metrics[:1] for of in ("mean", "worst_tenth")]
    wanted = [*study.metrics[:1], *spread, *study.metrics[1:]]
    wanted += [] if study.settings.against else [worst, "epsilon"]
    if any(any(setting.values("void_rounds")) for setting in settings):
        wanted.append("void_rounds")
    for metric in filter(study.has, dict.fromkeys(wanted)):
        found.append(
            FigureColumn(metric, study.metric_label(metric), [s.values(metric) for s in settings])
        )
    if "simulated_seconds" in study.logged and "simulated_seconds" not in wanted:
        means = [
            [fmean(series(r.rows, "simulated_seconds").values() or [0]) for r in s.counted]
            for s in settings
        ]
        found.append(FigureColumn("round_seconds", study.metric_label("simulated_seconds"), means))
    if study.settings.budget:
        for key, title, cost in (
            ("rounds", "Rounds", ()),
            ("gradients", "Gradients", ("gradient_evaluations",)),
        ):
            spent = [
                [max(r.cumulative_cost(*cost).values(), default=0) for r in s.counted]
                for s in settings
            ]
            found.append(FigureColumn(f"{key}_spent", title, spent, is_count=True))
    if study.target is not None:
        costs = {"rounds": [], "simulated_seconds": ["simulated_seconds"]}
        for name, keys in costs.items():
            if set(keys) <= set(study.logged):
                title = f"{name.replace('_', ' ').capitalize()} to {study.target:g}"
                values = [study.costs_to_target(setting, *keys) for setting in settings]
                found.append(FigureColumn(f"{name}_to_target", title, values, is_count=True))
    return found


def names(study: Study, setting: Setting) -> dict[str, Any]:
    """What a row says of its setting, by column."""
    cells = {"method": setting.variant} if setting.variant else {}
    cells |= setting.point
    if any(other.tuned for other in study.compared):
        cells["chosen"] = study.describe(setting.tuned) if setting.validation() else "-"
    return cells or {"scenario": study.name}


def as_lines(study: Study, brief: bool = False) -> list[list[str]]:
    """A header, then a row for each setting."""
    found, keys = columns(study), names(study, study.compared[0])
    if brief:
        found = [
            c for c in found if c.key in study.metrics or not c.key.startswith(_OPTIONAL_COLUMNS)
        ]
    arrangement = Arrangement(study)
    has_diverged = any(setting.diverged for setting in study.compared)
    lines = [
        [
            *(_title(study, key) for key in keys),
            "n",
            *(["Diverged"] if has_diverged else []),
            *(c.title for c in found),
        ]
    ]
    for row, setting in enumerate(study.compared):
        counted, seeds = len(setting.counted), len(setting.runs)
        n = str(seeds) if counted == seeds else f"{counted} of {seeds}"
        diverged = [str(setting.diverged)] if has_diverged else []
        labels = (study.label(format_value(name)) for name in names(study, setting).values())
        cells = {column.key: column.text(row, counted) for column in found}
        for metric in cells.keys() & study.metrics:
            cells[metric] = marked(cells[metric], arrangement, setting, metric)
        lines.append([*labels, n, *diverged, *cells.values()])
    return lines


def _title(study: Study, key: str) -> str:
    label = study.key_label(key)
    return label.replace("_", " ").capitalize() if label == study.short(key) else label


def details_table(study: Study, brief: bool = False) -> ResultTable:
    header, *rows = as_lines(study, brief)
    caption = f"Values {when_scored(study)}."
    if study.is_sweep:
        caption = (
            f"Mean ± standard deviation {when_scored(study)}, over the n seeds that completed."
        )
    keys = [column.key for column in columns(study)]
    if not brief and any(key.startswith("worst_tenth") for key in keys):
        caption += " The worst tenth is of the clients, each scored on its own training samples."
    if any(key.startswith("personal_") for key in keys):
        caption += (
            " Personal figures are of each client's model on its local test set: pooled over the"
            " samples, or as the mean or the worst tenth of the clients."
        )
    arrangement, by_rivals = Arrangement(study), defaultdict(list)
    for setting, row in zip(study.compared, rows, strict=True):
        by_rivals[id(arrangement.rivals(setting))].append(row)
    blocks = list(by_rivals.values()) if len(by_rivals) < len(rows) else [rows]
    among = "in its group of rows" if len(blocks) > 1 else "in its column"
    caption += about_marks(arrangement, study.metrics, among)
    caption += about_target(study) + about_tuning(study)
    return ResultTable(header, blocks, len(names(study, study.compared[0])), caption)


def when_scored(study: Study) -> str:
    at, budget = study.options.at, study.settings.budget
    within = f" within {budget:,} gradient evaluations" if budget else ""
    if at == "best":
        return f"at each run's best round on the validation samples{within}"
    if at not in (None, "last", "last-1"):
        return f"over the last {str(at).removeprefix('last-')} evaluations{within}"
    if at is None and study.settings.against:
        return f"over the second half of a run{within}"
    if at != "last-1" and any(run.kept_round is not None for run in study.runs):
        return "at the round whose model each run kept"
    return f"at the last evaluation{within}" if budget else "after the last round"


def about_target(study: Study) -> str:
    if study.target is None:
        return ""
    side = "at least" if study.direction(study.metrics[0]) == "higher" else "at most"
    origin = ", about the median of the results" * (study.settings.target is None)
    metric = study.metrics[0].replace("_", " ")
    return f" The target for {metric} is {side} {study.target:g}{origin}."


def about_tuning(study: Study) -> str:
    is_tuned = any(setting.tuned for setting in study.compared)
    return " Tuned values were chosen on validation samples." if is_tuned else ""


def against_baseline(arrangement: Arrangement, setting: Setting, metric: str) -> Difference | None:
    baseline = arrangement.baseline(setting)
    if baseline is None or baseline is setting:
        return None
    return paired_difference(setting.by_seed(metric), baseline.by_seed(metric))


def diverged_pairs(setting: Setting, baseline: Setting) -> int:
    """On how many seeds one of the two diverged."""
    return len({run.seed for run in (*setting.runs, *baseline.runs) if run.status == "diverged"})


def summary_rows(study: Study) -> list[dict[str, Any]]:
    found, arrangement, rows = columns(study), Arrangement(study), []
    for number, setting in enumerate(study.compared):
        row = names(study, setting) | {"n": len(setting.counted), "seeds": len(setting.runs)}
        row["diverged"] = setting.diverged
        row["failed"] = sum(run.status == "failed" for run in setting.runs)
        for column in found:
            values = column.values[number]
            row[f"{column.key}_mean"] = fmean(values) if values else None
            row[f"{column.key}_std"] = (
                stdev(values) if len(values) > 1 and math.inf not in values else None
            )
        if study.target is not None:
            row |= {"target": study.target, "reached": len(study.costs_to_target(setting))}
        for cost in ("local_epochs", "gradient_evaluations", "bytes_up", "bytes_down"):
            totals = [
                sum(series(run.rows, cost).values())
                for run in setting.counted
                if cost in run.logged
            ]
            row[f"total_{cost}"] = fmean(totals) if totals else None
        if (baseline := arrangement.baseline(setting)) is not None:
            row["diverged_pairs"] = diverged_pairs(setting, baseline)
        for metric in study.metrics if study.options.baseline is not None else ():
            mean, margin = against_baseline(arrangement, setting, metric) or (None, None)
            row[f"{metric}_difference"] = mean
            for end, sign in (("low", -1), ("high", 1)):
                bound = None if mean is None or margin is None else mean + sign * margin
                row[f"{metric}_difference_{end}"] = bound
        rows.append(row)
    return rows


def run_rows(study: Study) -> list[dict[str, Any]]:
    return [
        names(study, setting)
        | {"seed": run.seed, "status": run.status}
        | {metric: setting.by_seed(metric).get(run.seed or 0) for metric in study.metrics}
        | {"folder": run.folder}
        for setting in study.compared
        for run in setting.runs
    ]


def round_rows(study: Study) -> list[dict[str, Any]]:
    """Every number of every round of the compared runs."""
    return [
        names(study, setting)
        | {"seed": run.seed, "status": run.status}
        | {key: row.get(key) for key in run.logged}
        for setting in study.compared
        for run in setting.runs
        for row in run.rows
    ]
