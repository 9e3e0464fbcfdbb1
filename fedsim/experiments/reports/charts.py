"""A study's charts. Each draws into axes that it is given."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.core.figures import COLOURS, fit_scale, label_rounds, new_figure, save_figure
from fedsim.experiments.reports.labels import ROUNDS, TIME, WORK, Cost
from fedsim.experiments.reports.records import Record
from fedsim.experiments.reports.study import Setting, Study, format_value
from fedsim.experiments.run_folder import series

_LINE_STYLES = (
    "-",
    "--",
    "-.",
    (0, (6, 3)),
    ":",
    (0, (3, 1, 1, 1, 1, 1)),
    (0, (1, 3)),
    (0, (9, 2)),
)
_FEW_POINTS = 12
_PAPER_POINTS = 8
_MAX_MAPPED_CLIENTS, _MAX_NAMED_CLASSES = 100, 20


def lines_of(study: Study) -> list[str]:
    return list(dict.fromkeys(map(study.line, study.compared)))


def style(study: Study, line: str) -> dict[str, Any]:
    """A line's colour and dashes, which keep it visible under another and in grey print."""
    number = lines_of(study).index(line)
    dashes = _LINE_STYLES[(number + number // len(COLOURS)) % len(_LINE_STYLES)]
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": dashes}


@contextmanager
def chart_grid(
    study: Study, settings: list[Setting], rows: int = 1, columns: int = 1, title: str = ""
) -> Iterator[Any]:
    """Axes in a new figure, which gets a legend of the lines of `settings` afterwards."""
    notes = _divergence_notes(study, settings)
    lines = lines_of(study) if settings and (len(lines_of(study)) > 1 or notes) else []
    labels = {line: line + notes.get(line, "") for line in lines}
    if (size := study.options.size) is None:
        width, points = 0.8 + 4 * columns, 10
        legend_rows = -(-len(labels) // _legend_columns(labels.values(), width, points))
        height = 0.3 + 2.9 * rows + 0.22 * legend_rows
    else:
        width, height, points = size[0] * columns, size[1] * rows, _PAPER_POINTS
    with new_figure((width, height), title, points) as figure:
        yield figure.subplots(rows, columns, squeeze=False)
        drawn = {line.get_gid(): line for axes in figure.axes for line in axes.get_lines()}
        if shown := [line for line in labels if line in drawn or line in notes]:
            figure.legend(
                [drawn.get(line) or _blank_handle() for line in shown],
                [labels[line] for line in shown],
                loc="outside lower center",
                ncols=_legend_columns(labels.values(), width, points),
            )


def _divergence_notes(study: Study, settings: list[Setting]) -> dict[str, str]:
    """By line: a mean that leaves out diverged runs looks better than the method is."""
    statuses: dict[str, list[str]] = defaultdict(list)
    for setting in settings:
        statuses[study.line(setting)] += [run.status for run in setting.runs]
    return {
        line: " (diverged)" if count == len(own) else f" ({count} of {len(own)} diverged)"
        for line, own in statuses.items()
        if (count := own.count("diverged"))
    }


def _blank_handle() -> Any:
    from matplotlib.lines import Line2D

    return Line2D([], [], linestyle="none")


def _legend_columns(labels: Iterable[str], width: float, points: float) -> int:
    return max(1, int(width / points / (0.062 + 0.0075 * max(map(len, labels), default=0))))


def draw_curves(
    axes: Any, study: Study, settings: list[Setting], metric: str, cost: Cost = ROUNDS
) -> None:
    """The mean over the seeds, in a band from the least to the greatest."""
    for setting in settings:
        x, ys = _interpolated(setting.counted, metric, cost)
        if len(x):
            _band(axes, study, study.line(setting), x, list(ys.T))
    if cost is ROUNDS:
        label_rounds(axes)
    axes.set(xlabel=cost.label, ylabel=study.metric_label(metric))
    if cost is not ROUNDS:
        fit_scale(axes.xaxis, [line.get_xdata()[-1] for line in axes.get_lines()], 8)
    if axes.get_xscale() == "log":
        axes.xaxis.get_major_locator().set_params(subs=(1, 3))  # the curves span several decades
    axes.grid()


def draw_against(axes: Any, study: Study, settings: list[Setting], metric: str) -> None:
    against = study.settings.against
    assert against is not None
    lines: dict[str, dict[Any, list[float]]] = defaultdict(dict)
    numeric = all(isinstance(value, int | float) for value in study.settings.over[against])
    for setting in settings:
        if values := setting.values(metric):
            x = setting.point[against]
            lines[study.line(setting)][x if numeric else study.label(format_value(x))] = values
    for line, points in lines.items():
        _band(axes, study, line, list(points), list(points.values()))
    if numeric:
        fit_scale(axes.xaxis, [x for points in lines.values() for x in points], 20)
    axes.set(xlabel=study.options.labels.get(against, against), ylabel=study.metric_label(metric))
    axes.grid()


def fair_cost(study: Study) -> Cost:
    """What to compare by. An asynchronous round is not a synchronous one's equal."""
    runs = [run for setting in study.compared for run in setting.counted]
    is_async = any("staleness" in run.logged and "simulated_seconds" in run.logged for run in runs)
    if study.settings.budget or not is_async:
        return WORK if study.settings.budget else ROUNDS
    return TIME if all("simulated_seconds" in run.logged for run in runs) else WORK


def draw_result(
    axes: Any, study: Study, settings: list[Setting], metric: str, cost: Cost = ROUNDS
) -> None:
    if study.settings.against:
        draw_against(axes, study, settings, metric)
    else:
        draw_curves(axes, study, settings, metric, cost)


def draw_clients(axes: Any, study: Study, settings: list[Setting], metric: str) -> None:
    """Every client's score, from the worst to the best."""
    shares = np.linspace(0, 1, 101)
    for setting in settings:
        scores = (run.population.get(metric, []) for run in setting.counted)
        known = [kept for own in scores if (kept := [v for v in own if v is not None])]
        places = shares if study.direction(metric) == "higher" else 1 - shares
        if quantiles := [np.quantile(own, places, method="inverted_cdf") for own in known]:
            _band(axes, study, study.line(setting), 100 * shares, list(np.array(quantiles).T))
    axes.axvspan(0, 10, color="0.92", zorder=0)
    axes.text(
        0.055,
        0.98,
        "worst tenth",
        transform=axes.transAxes,
        rotation=90,
        ha="center",
        va="top",
        color="0.4",
        size="small",
    )
    axes.set(xlabel="Clients, from the worst served (%)", xlim=(0, 100))
    samples = "local test set" if metric.startswith("personal_") else "samples"
    axes.set_ylabel(f"{study.metric_label(metric.removeprefix('personal_'))} on own {samples}")
    axes.grid()


def draw_labels(axes: Any, run: Record) -> None:
    """Clients side by side, ordered by their commonest class."""
    counts = np.array(run.population["labels"], float)[:_MAX_MAPPED_CLIENTS]
    order = np.lexsort((-counts.max(axis=1), counts.argmax(axis=1)))
    counts = counts[order]
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    image = axes.imshow(shares.T, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    axes.figure.colorbar(image, label="Share of its samples")
    classes = run.manifest["data"]["classes"]
    if len(classes) <= _MAX_NAMED_CLASSES:
        axes.set_yticks(range(len(classes)), [str(name)[:20] for name in classes])
    population = run.population["population"]
    which = f"{len(counts)} of the {population:,}" if len(counts) < population else population
    axes.set(xlabel=f"{which} clients, by commonest class", ylabel="Class", xticks=[])
    if (sites := run.population.get("site")) and len(sites) <= _MAX_NAMED_CLASSES:
        axes.set_xticks(range(len(order)), [sites[place][:20] for place in order], rotation=90)


def scale_rows(row: Any, study: Study, metric: str) -> None:
    if study.direction(metric) != "higher":
        values = [y for axes in row for line in axes.get_lines() for y in line.get_ydata()]
        fit_scale(row[0].yaxis, values, 20)
    row[0].autoscale_view()


def comparison(study: Study, title: str = "") -> Any:
    """A figure with a row of panels for each metric, and a column for each value of the facet."""
    metrics = study.metrics
    shape = (len(metrics), len(study.panels)) if study.facet else (1, len(metrics))
    with chart_grid(study, study.compared, *shape, title) as grid:
        for metric, row in zip(metrics, grid.reshape(len(metrics), -1), strict=True):
            for (name, settings), axes in zip(study.panels.items(), row, strict=True):
                draw_result(axes, study, settings, metric, fair_cost(study))
                axes.set_title(name if metric == metrics[0] else "", fontsize="medium")
                if axes is not row[0]:
                    axes.sharey(row[0])
            scale_rows(row, study, metric)
    return grid[0, 0].figure


def draw_comparison(study: Study, path: Path) -> bool:
    """Whether there was anything to draw."""
    if study.metrics:
        save_figure(comparison(study, study.name), path)
    return bool(study.metrics)


def _band(axes: Any, study: Study, line: str, x: Any, seeds: list[Any]) -> None:
    look, marker = style(study, line), "o" if len(x) <= _FEW_POINTS else None
    axes.plot(x, [np.mean(values) for values in seeds], marker=marker, ms=4, gid=line, **look)
    low, high = [min(values) for values in seeds], [max(values) for values in seeds]
    axes.fill_between(x, low, high, color=look["color"], alpha=0.15, linewidth=0)


def _interpolated(runs: list[Record], metric: str, cost: Cost) -> tuple[Any, Any]:
    """Interpolate the seeds' curves, whose costs differ, to one grid that all of them cover."""
    curves = []
    for run in runs:
        costs = run.cumulative_cost(*cost.keys)
        if (values := series(run.rows, metric)) and set(cost.keys) <= set(run.logged):
            curves.append((np.array([costs[r] for r in values]) / cost.unit, [*values.values()]))
    if not curves:
        return [], None
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(curves[0][0].clip(first, last))
    return grid, np.array([np.interp(grid, x, y) for x, y in curves])
