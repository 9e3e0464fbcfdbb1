"""Mean effort and total payment against the reward factor."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedsim.core.figures import COLOURS, panels

from .game import Equilibrium, Game

_POINTS = 60


def draw_game(game: Game, chosen: Equilibrium, title: str, path: Path) -> None:
    activation, jump, saturation = game.thresholds
    left, right = min(0.8 * activation, chosen.reward), max(1.1 * saturation, chosen.reward)
    # Dense near the jump, where the curves are steep; each side is a line of its own.
    closing = np.linspace(0, 1, _POINTS) ** 2 * (1 - 1e-7) + 1e-7
    sides = [[game.solve(jump + (end - jump) * t) for t in closing] for end in (left, right)]
    quantities: dict[str, Callable[[Equilibrium], float]] = {
        "Mean effort (epochs)": lambda found: found.mean_effort,
        "Total payment a round": lambda found: found.payments.sum(),
    }
    with panels(path, title, 1, 2, (5.2, 3.6)) as grid:
        for axes, (label, value) in zip(grid[0], quantities.items(), strict=True):
            for side in sides:
                axes.plot([found.reward for found in side], list(map(value, side)), c=COLOURS[0])
            for (name, at), colour in zip(
                game.thresholds._asdict().items(), COLOURS[1:], strict=False
            ):
                axes.axvline(at, c=colour, linestyle="--", linewidth=1, label=f"{name} {at:.4g}")
            axes.plot(
                chosen.reward, value(chosen), "o", c="black", label=f"offered {chosen.reward:.5g}"
            )
            axes.set(xlabel="Reward factor", ylabel=label, ylim=(0, None))
            axes.grid()
        axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
