"""A run's learning curves."""

from pathlib import Path
from typing import Any

from fedsim.atomic import atomic_file

_SPLITS = {
    "test": ("test", "#0072B2"),
    "validation": ("validation", "#009E73"),
    "train": ("clients' data", "#D55E00"),
    "local": ("local training", "#999999"),
}
_PANELS = {"loss": "Loss", "accuracy": "Accuracy", "rmse": "Root mean squared error"}
_FEW_POINTS = 15
_LOG_SCALE_RATIO = 100


def draw_curves(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    panels = {metric: found for metric in _PANELS if (found := _series(rows, metric))}
    if not panels:
        return
    figure = Figure(figsize=(0.5 + 4.5 * len(panels), 3.6), dpi=130, layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (metric, series) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for split, points in series.items():
            label, colour = _SPLITS[split]
            marker = "o" if len(points) <= _FEW_POINTS else None
            axes.plot(list(points), list(points.values()), label=label, color=colour, marker=marker)
        values = [value for points in series.values() for value in points.values()]
        if metric != "accuracy" and 0 < min(values) * _LOG_SCALE_RATIO < max(values):
            axes.set_yscale("log")
        axes.set(xlabel="Round", ylabel=_PANELS[metric])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    with atomic_file(path) as file:
        figure.savefig(file, format="png")


def _series(rows: list[dict[str, Any]], metric: str) -> dict[str, dict[int, float]]:
    series = {}
    for split in _SPLITS:
        key = f"{split}_{metric}"
        if points := {row["round"]: row[key] for row in rows if row.get(key) is not None}:
            series[split] = points
    return series
