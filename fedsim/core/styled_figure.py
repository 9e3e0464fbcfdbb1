"""A Matplotlib figure that keeps fedsim's style, whoever saves or shows it later."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure


@contextmanager
def styled(points: float) -> Iterator[None]:
    style: Any = {
        "font.size": points,
        "lines.linewidth": 0.15 * points,
        "text.parse_math": False,  # users' names stay text
        "text.usetex": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.formatter.use_mathtext": False,
        "legend.frameon": False,
        "grid.alpha": 0.25,
        "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    }
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        yield


class StyledFigure(Figure):
    points: float = 10

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with styled(self.points):  # ticks and fonts are settled only now
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """A notebook shows a figure by itself only once pyplot is in use."""
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()
