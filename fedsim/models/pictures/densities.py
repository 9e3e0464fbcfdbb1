"""A learned density beside the data, and samples drawn from it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.figures import COLOURS, panels

_PIXELS = 150


def draw_density(
    density: Callable[[Tensor], Tensor],
    data: Tensor,
    drawn: Tensor,
    names: tuple[str, ...],
    title: str,
    path: Path,
) -> None:
    """In more than two dimensions, only the first two coordinates of data and samples."""
    low, high = data.amin(dim=0).numpy(), data.amax(dim=0).numpy()
    margin = np.where(high > low, 0.15 * (high - low), 1)
    ticks = np.linspace(low - margin, high + margin, _PIXELS).T
    if len(names) == 1:
        with panels(path, title, 1, 1, size=(5.5, 3.8)) as grid:
            _draw_on_line(grid[0, 0], density, ticks[0], data, drawn, names[0])
        return
    clouds = {"Data": data, "Samples from the model": drawn}
    with panels(path, title, 1, 3 if len(names) == 2 else 2, size=(4.0, 3.8)) as grid:
        for axes, (name, points), colour in zip(grid[0], clouds.items(), COLOURS, strict=False):
            axes.scatter(*points[:, :2].T, s=5, c=colour, alpha=0.6, linewidths=0)
            axes.set_title(name, fontsize="medium")
        if len(names) == 2:
            x, y = np.meshgrid(*ticks)
            values = density(torch.from_numpy(np.column_stack([x.ravel(), y.ravel()])))
            shading = grid[0, 2].pcolormesh(x, y, values.view(x.shape), cmap="Blues", vmin=0)
            grid[0, 2].set_title("The model's density", fontsize="medium")
            grid[0, 2].figure.colorbar(shading)
        for axes in grid[0]:
            axes.set(
                xlabel=names[0], ylabel=names[1], xlim=ticks[0, [0, -1]], ylim=ticks[1, [0, -1]]
            )


def _draw_on_line(
    axes: Any, density: Callable[[Tensor], Tensor], x: Any, data: Tensor, drawn: Tensor, name: str
) -> None:
    bins = x[::4]
    axes.hist(data[:, 0], bins, density=True, color=COLOURS[0], alpha=0.4, label="data")
    axes.hist(drawn[:, 0], bins, density=True, color=COLOURS[1], histtype="step", label="samples")
    axes.plot(x, density(torch.from_numpy(x)[:, None]), c="black", label="the model's density")
    axes.set(xlabel=name, ylabel="Density")
    axes.legend()
