"""Pictures of points that move through a model's depth."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.figures import COLOURS, class_colours, class_legend, fit_scale, panels
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec

_METRICS = {"loss": "Loss", "accuracy": "Accuracy", "rmse": "Root mean squared error"}
_MAX_PATHS = 300
_PIXELS = 200


def draw_trajectories(
    states: Tensor,
    targets: Tensor,
    spec: DataSpec,
    along: list[dict[str, float]],
    horizon: float,
    title: str,
    path: Path,
) -> None:
    """`states` is `[times, samples, d]`, and `along` holds the metrics at those times."""
    metrics = [name for name in _METRICS if name in along[0]]
    colours = class_colours(targets.tolist()) if spec.classes else _by_value(targets[:, 0])
    times = np.linspace(0, horizon, len(along))
    with panels(path, title, 1, 1 + len(metrics), size=(4.3, 3.9)) as grid:
        first, *others = grid[0]
        _draw_paths(first, states, colours)
        first.set_title("From time 0 (open) to T (filled)", fontsize="medium")
        class_legend(first.figure, spec.classes)
        for axes, metric in zip(others, metrics, strict=True):
            values = [row[metric] for row in along]
            axes.plot(times, values, "o-", c=COLOURS[0], markersize=4)
            axes.set(xlabel="Time of the readout", ylabel=_METRICS[metric])
            if metric != "accuracy":
                fit_scale(axes.yaxis, values, 20)
            axes.grid()


def draw_controls(
    states: Tensor, labels: Tensor | None, classes: tuple[str, ...], title: str, path: Path
) -> None:
    """A construction's points at the start, on their way, and at the end."""
    kept = slice(None, None, math.ceil(states.shape[1] / _MAX_PATHS))
    numbers = range(states.shape[1]) if labels is None else labels.tolist()
    states, colours = states[:, kept], class_colours(numbers)[kept]
    plane, names = _in_plane(states, keep_last=labels is not None)
    with panels(path, title, 1, 3, size=(4.0, 3.9)) as grid:
        start, middle, end = grid[0]
        _draw_paths(middle, states, colours, keep_last=labels is not None)
        for axes, points in ((start, plane[0]), (end, plane[-1])):
            axes.scatter(*points.T, c=colours, s=22)
            axes.set(xlabel=names[0], ylabel=names[1])
        for axes, name in zip(grid[0], ("Start", "Paths", "End"), strict=True):
            axes.set_title(name, fontsize="medium")
        if labels is not None:
            end.axhline(1, c="black", linestyle="--", linewidth=1)
            class_legend(end.figure, classes)


def draw_regions(
    scores: Callable[[Tensor], Tensor], samples: Samples, spec: DataSpec, title: str, path: Path
) -> None:
    """A classifier's answer all over the plane of the samples' two main directions."""
    from matplotlib.colors import to_rgba_array

    inputs = samples.inputs.flatten(1)
    points = torch.nn.functional.pad(inputs, (0, max(0, 2 - inputs.shape[1])))
    centre, basis, names = _plane_of(points, keep_last=False)
    flat = ((points - centre) @ basis.T).numpy()
    margin = 0.05 * np.ptp(flat, axis=0).max() or 1
    low, high = flat.min(axis=0) - margin, flat.max(axis=0) + margin
    pixels = np.stack(np.meshgrid(*np.linspace(low, high, _PIXELS).T), axis=-1).reshape(-1, 2)
    answers = scores((torch.from_numpy(pixels) @ basis + centre)[:, : inputs.shape[1]]).argmax(1)
    image = to_rgba_array(class_colours(range(spec.outputs)), 0.25)[answers.numpy()]
    with panels(path, title, 1, 1, size=(6.0, 4.8)) as grid:
        axes, extent = grid[0, 0], (low[0], high[0], low[1], high[1])
        axes.imshow(
            image.reshape(_PIXELS, _PIXELS, 4), origin="lower", extent=extent, aspect="auto"
        )
        axes.scatter(*flat.T, c=class_colours(samples.targets.tolist()), s=22)
        names = spec.axes if spec.input_shape == (2,) else names
        axes.set(xlabel=names[0], ylabel=names[1])
        class_legend(axes.figure, spec.classes)


def _draw_paths(axes: Any, states: Tensor, colours: Any, keep_last: bool = False) -> None:
    from matplotlib.collections import LineCollection

    plane, names = _in_plane(states, keep_last)
    paths = list(plane.transpose(1, 0, 2))
    axes.add_collection(LineCollection(paths, colors=colours, linewidths=0.7, alpha=0.35))
    axes.scatter(*plane[0].T, facecolors="none", edgecolors=colours, s=10, linewidths=0.6)
    axes.scatter(*plane[-1].T, c=colours, s=12, zorder=3)
    axes.set(xlabel=names[0], ylabel=names[1])


def _in_plane(states: Tensor, keep_last: bool) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    states = states.double().nan_to_num()
    if states.shape[2] == 1:
        depth = torch.linspace(0, 1, len(states))[:, None, None].expand_as(states)
        return torch.cat([depth, states], dim=2).numpy(), ("Share of the depth", "x0")
    centre, basis, names = _plane_of(torch.cat([states[0], states[-1]]), keep_last)
    return ((states - centre) @ basis.T).numpy(), names


def _plane_of(points: Tensor, keep_last: bool) -> tuple[Tensor, Tensor, tuple[str, ...]]:
    """An origin, two directions and their names: principal ones, unless two axes will do."""
    dimension = points.shape[1]
    if dimension == 2 or keep_last or len(points) < 2:
        basis = torch.eye(dimension, dtype=points.dtype)[[0, -1]]
        return points.new_zeros(dimension), basis, ("x0", f"x{dimension - 1}")
    centre = points.mean(dim=0)
    basis = torch.linalg.svd(points - centre, full_matrices=False).Vh[:2]
    return centre, basis, ("First principal direction", "Second principal direction")


def _by_value(values: Tensor) -> Any:
    from matplotlib import colormaps
    from matplotlib.colors import Normalize

    return colormaps["viridis"](Normalize()(values.numpy()))
