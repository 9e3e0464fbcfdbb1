"""The paths of the clients' models over a two-dimensional objective."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.figures import COLOURS, panels

_GRID = 160
_MARGIN = 0.15


def draw_paths(
    rows: list[dict[str, Any]], surface: Callable[[Tensor], Tensor], title: str, path: Path
) -> None:
    from matplotlib.ticker import MaxNLocator

    rows = [row for row in rows if "position" in row]
    tracks = np.array([row.get("positions", [row["position"]]) for row in rows], dtype=float)
    if not len(rows) or not np.isfinite(tracks).all():
        return
    low, high = tracks.min(axis=(0, 1)), tracks.max(axis=(0, 1))
    margin = _MARGIN * ((high - low).max() or 1)
    x, y = np.meshgrid(*np.linspace(low - margin, high + margin, _GRID).T)
    points = torch.from_numpy(np.column_stack([x.ravel(), y.ravel()]))
    heights = surface(points).view(x.shape).numpy()
    # The walls of a valley would otherwise take all the levels.
    lowest, highest = np.nanquantile(heights, [0, 0.7])
    with panels(path, title, 1, 1, size=(6.2, 5.4)) as grid:
        axes = grid[0, 0]
        if lowest < highest < np.inf:
            levels = MaxNLocator(18).tick_values(lowest, highest)
            shading = axes.contourf(x, y, heights, levels, cmap="Greys_r", extend="max", alpha=0.55)
            axes.figure.colorbar(shading, label="Objective")
        for client in range(tracks.shape[1]):
            axes.plot(*tracks[:, client].T, c=COLOURS[client % 6], linewidth=0.8, alpha=0.85)
        axes.plot(*tracks[0].T, "o", c="black", mfc="white", label=f"round {rows[0]['round']}")
        axes.plot(*tracks[-1].T, "o", c="black", mec="white", label=f"round {rows[-1]['round']}")
        axes.set(xlabel="x0", ylabel="x1")
        axes.legend(frameon=True)
