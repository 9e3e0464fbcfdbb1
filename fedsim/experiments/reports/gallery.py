"""Which charts a study gets."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedsim.experiments.reports import charts, labels
from fedsim.experiments.reports.labels import metric_label
from fedsim.experiments.reports.study import Setting, Study
from fedsim.experiments.run_folder import series

# Every method logs these, and they are either drawn already or of no use as curves.
_COMMON = re.compile(
    "round|lr|seconds|cohort|polled|local_steps|.*_evaluations|bytes_.*|client_seconds"
    "|(test|validation|personal_validation)_.*"
)


@dataclass(frozen=True)
class Figure:
    section: str
    name: str
    """That of its files."""
    description: str
    drawn: Any


@dataclass(frozen=True)
class _Chart:
    section: str
    name: str
    description: str
    metric: str
    draw: Callable[[Any, Study, list[Setting]], None]


def draw_figures(study: Study) -> Iterator[Figure]:
    """A figure for each chart and panel: small ones stay legible in a column, or on a phone."""
    if study.is_sweep and study.metrics:
        yield Figure("comparison", "comparison", "", charts.comparison(study))
    for chart in _charts(study):
        for number, (title, settings) in enumerate(study.panels.items(), start=1):
            with charts.chart_grid(study, settings) as grid:
                chart.draw(grid[0, 0], study, settings)
                charts.scale_rows(grid[0], study, chart.metric)
                grid[0, 0].set_title(title, fontsize="medium")
            name = _file_name(chart.name) + f"-{number}" * bool(title)
            description = ", ".join(filter(None, [chart.description, title]))
            yield Figure(chart.section, name, description, grid[0, 0].figure)
    yield from _label_maps(study)


def _charts(study: Study) -> Iterator[_Chart]:
    for metric in study.metrics:
        draw = partial(charts.draw_result, metric=metric)
        yield _Chart("learning", metric, metric_label(metric), metric, draw)
    if study.settings.against or not study.metrics or study.metrics[0] not in study.logged:
        return
    main, runs = study.metrics[0], [run for s in study.compared for run in s.counted]
    is_compressed = any("compression" in run.scenario for run in runs)
    for cost in (labels.WORK, labels.BYTES, *([labels.UPLOAD] * is_compressed), labels.TIME):
        if set(cost.keys) <= set(study.logged):
            draw = partial(charts.draw_curves, metric=main, cost=cost)
            description = f"{metric_label(main)} against {cost.label.lower()}"
            yield _Chart("costs", f"{main}-by-{cost.name}", description, main, draw)
    for metric in (p + name for p in ("personal_", "") for name in ("accuracy", "rmse", "loss")):
        if any(metric in run.population for run in runs):
            draw = partial(charts.draw_clients, metric=metric)
            yield _Chart(
                "clients", "clients", f"{metric_label(metric)} across clients", metric, draw
            )
            break
    for metric in study.logged:
        values = {value for run in runs for value in series(run.rows, metric).values()}
        is_usual = metric in ("local_epochs", "late_clients", "offline_clients")
        if not (_COMMON.fullmatch(metric) or metric in study.metrics) and len(values) > is_usual:
            draw = partial(charts.draw_curves, metric=metric)
            yield _Chart("diagnostics", metric, metric_label(metric), metric, draw)


def _label_maps(study: Study) -> Iterator[Figure]:
    """Draw a label map for each way of splitting the data, at its first seed."""
    splits: dict[str, tuple[Setting, Any]] = {}
    for setting in study.compared:
        for run in setting.runs:
            if "labels" in run.population:
                key = repr([run.scenario.get(part) for part in ("data", "partition")])
                splits.setdefault(key, (setting, run))
    for number, (setting, run) in enumerate(splits.values(), start=1):
        own = {k: v for k, v in setting.point.items() if k.startswith(("data.", "partition."))}
        title = study.describe(own) or (setting.variant if len(splits) > 1 else "")
        title = ", ".join(filter(None, [title, f"seed {run.seed}"]))
        with charts.chart_grid(study, []) as grid:
            charts.draw_labels(grid[0, 0], run)
            grid[0, 0].set_title(title, fontsize="medium")
        name = "partition" + f"-{number}" * (len(splits) > 1)
        yield Figure("partition", name, f"The clients' labels, {title}", grid[0, 0].figure)


def _file_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[:100]
