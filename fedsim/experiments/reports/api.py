"""`fedsim.report`, and the `Report` that it and `fedsim.sweep` return."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fedsim.core.storage.folders import reading
from fedsim.experiments.reports import gallery, paper, summary
from fedsim.experiments.reports.cautions import cautions
from fedsim.experiments.reports.options import ReportOptions
from fedsim.experiments.reports.page import write_report
from fedsim.experiments.reports.study import Study, format_value
from fedsim.experiments.reports.templating import page_environment

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

logger = logging.getLogger(__name__)


class Report:
    """The results of a sweep or a run. A notebook shows it as the table for a paper."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._paper_table = paper.results_table(study)
        for caution in cautions(study):
            logger.warning("%s", caution)

    @property
    def folder(self) -> Path:
        """The folder of the sweep or the run."""
        return self._study.folder

    @cached_property
    def table(self) -> "DataFrame":
        """A row for each setting, with the mean and deviation of each metric over the seeds.

        `n` seeds completed and are in the means, and `diverged` were left out.
        """
        return _frame(summary.summary_rows(self._study))

    @cached_property
    def runs(self) -> "DataFrame":
        """A row for each compared run, with its seed, status, results and folder."""
        return _frame(summary.run_rows(self._study))

    @cached_property
    def metrics(self) -> "DataFrame":
        """A row for each round of each compared run."""
        return _frame(summary.round_rows(self._study))

    @cached_property
    def figures(self) -> "dict[str, Figure]":
        """Matplotlib figures by name, such as `"comparison"` and `"test_accuracy"`."""
        return {figure.name: figure.drawn for figure in gallery.draw_figures(self._study)}

    @property
    def latex(self) -> str:
        """The table for a paper, as in `table.tex`."""
        return self._paper_table.as_latex()

    def __repr__(self) -> str:
        return self._paper_table.as_text()

    def _repr_html_(self) -> str:
        tables = filter(None, [self._paper_table, paper.differences_table(self._study)])
        return page_environment().get_template("notebook.html").render(tables=tables)


def report(
    folder: str | os.PathLike[str],
    *,
    metric: str | None = None,
    better: Mapping[str, Literal["higher", "lower"]] | None = None,
    target: float | None = None,
    at: str | None = None,
    baseline: str | None = None,
    columns: str | None = None,
    labels: Mapping[str, str] | None = None,
    order: Sequence[str] = (),
    decimals: int | None = None,
    size: tuple[float, float] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """Write the page, figures and tables of a sweep or a run. None of the runs' code is run.

    Args:
        folder: The folder of a sweep or a run, finished or not.
        metric: The main metric, such as `"test_loss"`.
        better: Which way each metric of your own is better, as in `{"dice": "higher"}`.
        target: The value of the main metric to count the rounds to.
        at: Where a run is scored: `"last"`, `"best"` for its best round on the validation samples,
            or `"last-5"` for the mean of its last five evaluations.
        baseline: A row of the table, to which the others' paired differences are given.
        columns: The key of the grid whose values are the table's columns.
        labels: What to print in place of a method's name, a value, a key or a metric.
        order: Methods and values to put first, in this order.
        decimals: How many the table for a paper has. Default: by the spread of the seeds.
        size: The width and height of a figure in inches.
        out: Where to write. Default: in `folder`.

    Raises:
        InputError: The folder or an option is wrong; nothing was written.
    """
    path = Path(folder).expanduser()
    options = ReportOptions(
        metric=metric,
        better=dict(better or {}),
        target=target,
        at=at,
        baseline=None if baseline is None else format_value(baseline),
        columns=columns,
        labels={format_value(name): str(label) for name, label in (labels or {}).items()},
        order=[*map(format_value, [order] if isinstance(order, str) else order)],
        decimals=decimals,
        size=size,
    )
    with reading(path):
        study = Study.read(path, options)
        write_report(study, path if out is None else Path(out).expanduser(), [])
        return Report(study)


def _frame(rows: list[dict[str, object]]) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(rows)
