"""Pictures of a hardmax transformer: its commonest leaders, and one text on its way."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.figures import class_colours, class_legend, panels


def draw_leaders(
    counts: dict[str, int],
    votes: list[int],
    classes: tuple[str, ...],
    texts: int,
    title: str,
    path: Path,
) -> None:
    """`votes` holds the class that each word alone would get."""
    with panels(path, title, 1, 1, size=(5.5, 5.0)) as grid:
        axes = grid[0, 0]
        axes.barh(list(counts), list(counts.values()), color=class_colours(votes))
        axes.set(xlabel=f"Texts in which the word leads, of {texts:,}", ymargin=0.01)
        axes.invert_yaxis()
        class_legend(axes.figure, classes, "The word alone means")


def draw_tokens(
    states: Tensor,
    leaders: dict[int, str],
    normal: Tensor,
    offset: float,
    sides: dict[int, str],
    title: str,
    path: Path,
) -> None:
    """Tokens `[layers + 1, n, d]` at four depths, and the line normal.z + offset = 0.

    `sides` has the class on the line's negative side, and then the other one. The horizontal axis
    is the distance from the line, so the picture is true to the verdict in any dimension.
    """
    length = normal.norm().clamp(min=torch.finfo(normal.dtype).tiny)
    across = states - (states @ normal)[..., None] * normal / length**2
    widest = torch.linalg.svd(across[0] - across[0].mean(dim=0), full_matrices=False).Vh[0]
    plane = torch.stack([(states @ normal + offset) / length, across @ widest], dim=-1).numpy()
    reach = 1.35 * np.abs(plane[..., 0]).max() or 1
    depths = np.unique(np.rint(np.array([0, 0.25, 0.5, 1]) * (len(states) - 1)).astype(int))
    with panels(path, title, 1, len(depths), size=(3.4, 4.0)) as grid:
        for axes, depth in zip(grid[0], depths, strict=True):
            for (label, name), edge in zip(sides.items(), (-reach, reach), strict=True):
                axes.axvspan(0, edge, color=class_colours([label])[0], alpha=0.1, linewidth=0)
                axes.text(
                    edge / 2,
                    0.98,
                    name,
                    ha="center",
                    va="top",
                    transform=axes.get_xaxis_transform(),
                )
            axes.axvline(0, c="black", linewidth=1, label="decision line")
            _draw_depth(axes, plane[: depth + 1], leaders)
            axes.set(xlim=(-reach, reach), xlabel="Distance from the decision line", ymargin=0.25)
            axes.set_title(f"After layer {depth}" if depth else "Embedded", fontsize="medium")
            axes.sharey(grid[0, 0])
        handles = grid[0, 0].get_legend_handles_labels()
        grid[0, 0].figure.legend(*handles, loc="outside lower center", ncols=4)


def _draw_depth(axes: Any, so_far: NDArray[np.float64], leaders: dict[int, str]) -> None:
    now = so_far[-1]
    axes.plot(so_far[..., 0], so_far[..., 1], c="grey", linewidth=0.5, alpha=0.4)
    axes.scatter(*now.T, s=12, c="dimgrey", label="token")
    axes.scatter(*now[list(leaders)].T, s=90, c="black", marker="*", label="leader", zorder=3)
    axes.scatter(*now.mean(axis=0), s=70, c="crimson", marker="X", label="mean token", zorder=4)
    for token, word in leaders.items():
        axes.annotate(word, now[token], (0, 7), textcoords="offset points", ha="center", size=8)
