"""A run's learning curves."""

from collections.abc import Collection
from itertools import cycle
from pathlib import Path
from typing import Any

from fedsim.core.figures import COLOURS, fit_scale, label_rounds, panels
from fedsim.experiments.run_folder import series

_SOURCES = {
    "test_{}": ("test", COLOURS[0]),
    "validation_{}": ("validation", COLOURS[2]),
    "train_{}": ("clients' data", COLOURS[1]),
    "own_test_{}": ("test, clients' own models", COLOURS[3]),
    "personal_{}": ("local test sets, pooled", COLOURS[4]),
    "personal_{}_mean": ("local test sets, mean", COLOURS[5]),
    "personal_{}_worst_tenth": ("local test sets, worst tenth", COLOURS[6]),
    "local_{}": ("local training", COLOURS[7]),
    "{}": ("clients' own models", COLOURS[3]),
}
_PANELS = {
    "loss": "Loss",
    "gap": "Loss above the minimum",
    "perplexity": "Perplexity",
    "accuracy": "Accuracy",
    "auc": "AUC",
    "f1": "F1",
    "rmse": "Root mean squared error",
    "consensus_distance": "Consensus distance",
}
_FEW_POINTS = 15


def draw_curves(
    rows: list[dict[str, Any]], title: str, path: Path, test_sets: Collection[str] = ()
) -> None:
    named = {f"{name}_{{}}": (name, colour) for name, colour in zip(test_sets, cycle(COLOURS[1:]))}
    sources = _SOURCES | named
    curves = {
        metric: {
            source: points for source in sources if (points := series(rows, source.format(metric)))
        }
        for metric in _PANELS
    }
    curves = {metric: found for metric, found in curves.items() if found}
    if not curves:
        return
    with panels(path, title, 1, len(curves)) as grid:
        for axes, (metric, found) in zip(grid[0], curves.items(), strict=True):
            for source, points in found.items():
                label, colour = sources[source]
                marker = "o" if len(points) <= _FEW_POINTS else None
                look = {"c": colour, "marker": marker, "ls": "--" if source in named else "-"}
                axes.plot(*zip(*points.items(), strict=True), label=label, **look)
            if metric not in ("accuracy", "auc", "f1"):
                fit_scale(axes.yaxis, [v for points in found.values() for v in points.values()])
            label_rounds(axes)
            axes.set_ylabel(_PANELS[metric])
            axes.grid()
            if not named:
                axes.legend()
        if named:  # so many curves leave no room for a legend among them
            lines = {line.get_label(): line for axes in grid[0] for line in axes.get_lines()}
            columns = 3 * len(curves)
            axes.figure.legend(handles=[*lines.values()], loc="outside lower center", ncols=columns)
