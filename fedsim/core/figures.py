"""What all of fedsim's pictures have in common."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import atomic_file

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_LOG_SCALE_RATIO = 100


@contextmanager
def panels(
    path: Path, title: str, rows: int, columns: int, size: tuple[float, float] = (4.5, 3.4)
) -> Iterator[Any]:
    """A grid of axes of this size each, which is saved to `path` afterwards."""
    inches = 0.8 + size[0] * columns, 0.3 + size[1] * rows
    with new_figure(inches, title) as figure:
        yield figure.subplots(rows, columns, squeeze=False)
    save_figure(figure, path)


@contextmanager
def new_figure(inches: tuple[float, float], title: str = "", points: float = 10) -> Iterator[Any]:
    """A figure to draw in during the block, with text of so many points."""
    from fedsim.core.styled_figure import StyledFigure, styled

    with styled(points):
        figure = StyledFigure(figsize=inches, dpi=130, layout="constrained")
        figure.points = points
        if title:
            # Matplotlib's wrapping measures text as a formula even under text.parse_math = False.
            figure.suptitle(title.replace("$", r"\$"), wrap=True, parse_math=True)
        yield figure


def save_figure(figure: Any, path: Path, for_paper: bool = False) -> None:
    """For a paper it is finer, and has a PDF beside it."""
    with atomic_file(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=200 if for_paper else "figure")
    if for_paper:
        figure.set_layout_engine("none")  # it is laid out already
        with atomic_file(path.with_suffix(".pdf")) as file:
            figure.savefig(file, format="pdf", metadata={"CreationDate": None})


def require_new_picture(path: Path, flag: str) -> None:
    if path.exists():
        raise InputError(f"{flag}: {path} exists, and nothing is overwritten. Choose another name.")
    if path.suffix not in (".png", ".pdf", ".svg") or not path.parent.is_dir():
        raise InputError(f"{flag}: name a .png, .pdf or .svg file in a folder that exists.")


def class_colours(labels: Iterable[int]) -> list[str]:
    palette = (*COLOURS, "#882255", "#999933")
    return [palette[label % len(palette)] for label in labels]


def class_legend(figure: Any, classes: Sequence[str], title: str = "Class") -> None:
    """Add a legend of the classes, unless some would share a colour."""
    from matplotlib.patches import Patch

    colours = class_colours(range(len(classes)))
    if classes and len(set(colours)) == len(classes):
        patches = [Patch(color=colour) for colour in colours]
        figure.legend(patches, classes, loc="outside right center", title=title)


def fit_scale(axis: Any, values: list[float], ratio: float = _LOG_SCALE_RATIO) -> None:
    """Make an x or y axis logarithmic if its values span more than `ratio`."""
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    if values and 0 < min(values) * ratio < max(values):
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        if max(values) < 1000 * min(values):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FormatStrFormatter("%g"))
        axis.set_minor_formatter(NullFormatter())


def label_rounds(axes: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
