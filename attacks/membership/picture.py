"""ROC curves, also on logarithmic axes, where the few confident hits show."""

from pathlib import Path

from fedsim.core.figures import COLOURS, panels

from .roc import Ranks

_LEAST_RATE = 1e-3


def draw_roc(curves: dict[str, Ranks], title: str, path: Path) -> None:
    non_members = min(ranks.figures()["non_members"] for ranks in curves.values())
    measurable = min(0.1, max(_LEAST_RATE, 1 / non_members))
    with panels(path, title, 1, 2) as grid:
        for axes, least in zip(grid[0], (0, measurable), strict=True):
            for (name, ranks), colour in zip(curves.items(), COLOURS, strict=False):
                corners = ([max(x, least / 2) for x in rates] for rates in ranks.curve().values())
                label = f"{name}: AUC {ranks.auc:.3f}"
                axes.step(*corners, where="post", color=colour, label=label)
            axes.plot([least, 1], [least, 1], "--", color=COLOURS[-1], label="chance")
            axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
            axes.grid()
        grid[0, 0].legend(loc="lower right")
        grid[0, 1].set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1.2))
        for axis in (grid[0, 1].xaxis, grid[0, 1].yaxis):
            axis.set_major_formatter("{x:g}")
