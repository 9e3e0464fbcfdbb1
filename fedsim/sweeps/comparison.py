"""A sweep's table and picture: each metric's mean and spread over the seeds."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedsim.reports.figures import COLOURS, fit_scale, label_rounds, panels, series
from fedsim.sweeps.cells import describe
from fedsim.sweeps.running import Finished
from fedsim.sweeps.settings import SweepSettings

_MOST_PANELS = 4
_LINE_STYLES = ("-", "--", ":", "-.")

# Every seed's value of a metric, at each place along the x axis.
_Curve = dict[Any, list[float]]


def chosen_metrics(settings: SweepSettings, runs: list[Finished]) -> list[str]:
    logged = {key for run in runs for row in run.metrics for key in row}
    split = next((s for s in ("test", "validation", "train") if f"{s}_loss" in logged), "local")
    wanted = settings.metrics or [f"{split}_{name}" for name in ("loss", "accuracy", "rmse")]
    return [metric for metric in wanted if metric in logged]


def table(settings: SweepSettings, runs: list[Finished]) -> list[list[str]]:
    """A header, then a row for each setting, from the seeds that completed."""
    metrics = chosen_metrics(settings, runs)
    by_label: dict[str, list[Finished]] = defaultdict(list)
    for run in runs:
        by_label[run.cell.label() or "all"].append(run)
    rows = [["setting", "completed", *metrics]]
    for label, seeds in by_label.items():
        done = [run for run in seeds if run.status == "completed"]
        values = [
            [v for run in done for v in _outcome(settings, run, metric)] for metric in metrics
        ]
        rows.append([label, f"{len(done)}/{len(seeds)}", *map(_mean_and_spread, values)])
    return rows


def draw(settings: SweepSettings, runs: list[Finished], title: str, path: Path) -> bool:
    """A row of panels for each metric; a column for each value of the last key, if it has few."""
    runs = [run for run in runs if run.status == "completed"]
    if not (metrics := chosen_metrics(settings, runs)):
        return False
    keys = [key for key in settings.over if key != settings.against]
    several_lines = len(keys) + bool(settings.variants) > 1
    facet = keys[-1] if several_lines and len(settings.over[keys[-1]]) <= _MOST_PANELS else None
    columns = settings.over[facet] if facet else [None]
    shape = (len(metrics), len(columns)) if facet else (1, len(metrics))
    labels = list(dict.fromkeys(run.cell.label(facet, settings.against) for run in runs))
    legend = 0.6 + 0.08 * max(map(len, labels)) if len(labels) > 1 else 0
    with panels(path, title, *shape, (4.5 + legend / shape[1], 3.4)) as grid:
        for metric, row in zip(metrics, grid.reshape(len(metrics), -1), strict=True):
            for value, axes in zip(columns, row, strict=True):
                curves: dict[str, _Curve] = {label: defaultdict(list) for label in labels}
                for run in runs:
                    if facet is None or run.cell.point[facet] == value:
                        curve = curves[run.cell.label(facet, settings.against)]
                        for x, y in _points(settings, run, metric):
                            curve[x].append(y)
                _draw_panel(axes, curves, metric, settings.against)
                if axes is not row[0]:
                    axes.sharey(row[0])
                axes.set_title(describe(facet, value) if facet else "", fontsize="medium")
            _scale_row(row, metric)
        if legend:
            figure, lines = grid[0, 0].figure, grid[0, 0].get_lines()
            figure.legend(lines, labels, loc="outside right center")
    return True


def _points(settings: SweepSettings, run: Finished, metric: str) -> Iterable[tuple[Any, float]]:
    if settings.against is None:
        return series(run.metrics, metric).items()
    x = run.cell.point[settings.against]
    return [
        (x if isinstance(x, int | float) else str(x), y) for y in _outcome(settings, run, metric)
    ]


def _outcome(settings: SweepSettings, run: Finished, metric: str) -> list[float]:
    """The run's one figure for `metric`, if it logged it."""
    values = list(series(run.metrics, metric).values())
    if not values or settings.against is None:
        return values[-1:]
    return [fmean(values[len(values) // 2 :])]


def _mean_and_spread(values: list[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:#.4g}" if values else "-"
    return f"{fmean(values):#.4g} ± {stdev(values):.2g}"


def _draw_panel(axes: Any, curves: dict[str, _Curve], metric: str, against: str | None) -> None:
    for number, curve in enumerate(curves.values()):
        cycle, place = divmod(number, len(COLOURS))
        style = {"linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)], "color": COLOURS[place]}
        marker = "o" if against or len(curve) == 1 else None
        axes.plot(list(curve), [fmean(ys) for ys in curve.values()], marker=marker, **style)
        band = [min(ys) for ys in curve.values()], [max(ys) for ys in curve.values()]
        axes.fill_between(list(curve), *band, color=COLOURS[place], alpha=0.15, linewidth=0)
    if against is None:
        label_rounds(axes)
    else:
        axes.set_xlabel(against)
        fit_scale(axes.xaxis, [x for c in curves.values() for x in c if not isinstance(x, str)], 20)
    axes.set_ylabel(metric.replace("_", " "))
    axes.grid()


def _scale_row(row: Any, metric: str) -> None:
    if "accuracy" not in metric:
        values = [y for axes in row for line in axes.get_lines() for y in line.get_ydata()]
        fit_scale(row[0].yaxis, values, 20)
    row[0].autoscale_view()
