"""The tables for a paper: the results with the best in bold, and the differences to a baseline."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median, stdev

from fedsim.core.directions import measure_of
from fedsim.experiments.reports import summary
from fedsim.experiments.reports.arrangement import Arrangement
from fedsim.experiments.reports.paired import CONFIDENCE
from fedsim.experiments.reports.ranking import about_marks, marked
from fedsim.experiments.reports.study import Setting, Study
from fedsim.experiments.reports.table import Bold, ResultTable

_PLAIN_RANGE = (1e-3, 1e6)


@dataclass(frozen=True)
class _Notation:
    """How the numbers of one metric are written throughout a table."""

    factor: float
    format: str

    @classmethod
    def of(cls, study: Study, metric: str) -> "_Notation":
        """Three digits, and more where the seeds' typical deviation would not show in them."""
        seeds = [v for s in study.compared if (v := s.values(metric)) and math.inf not in v]
        is_share = measure_of(metric) == "accuracy" and all(
            0 <= v <= 1 for own in seeds for v in own
        )
        factor, wanted = 100 if is_share else 1, study.options.decimals
        if wanted is not None:
            return cls(factor, f".{wanted}f")
        sizes = [size for own in seeds if (size := factor * abs(fmean(own)))] or [1]
        if min(sizes) < _PLAIN_RANGE[0] or max(sizes) >= _PLAIN_RANGE[1]:
            return cls(factor, ".2e")
        decimals = 1 if is_share else max(2 - _exponent(median(sizes)), 1 - _exponent(min(sizes)))
        if spread := factor * median([stdev(own) for own in seeds if len(own) > 1] or [0]):
            decimals = min(max(decimals, -_exponent(spread)), decimals + 2)
        return cls(factor, f".{max(decimals, 0)}f")

    def __call__(self, value: float, sign: str = "") -> str:
        return format(self.factor * value, sign + self.format)

    def title(self, label: str) -> str:
        return f"{label} (%)" if self.factor == 100 else label


def _exponent(value: float) -> int:
    return math.floor(math.log10(value))


def results_table(study: Study) -> ResultTable:
    arrangement = Arrangement(study)
    columns = [_results(arrangement, metric) for metric in _shown_metrics(arrangement)]
    if not arrangement.column_keys:
        costs = (c for c in summary.columns(study) if c.is_count or c.key == "epsilon")
        columns += [_as_in_details(study, c) for c in costs if c.key not in study.metrics]
    columns = columns or [_Column("Result", _without_result)]
    seeds = max(len(setting.runs) for setting in study.compared)
    caption = f"{_subject(arrangement, columns)} {summary.when_scored(study)}"
    caption += f", as the mean ± standard deviation of {seeds} seeds." if seeds > 1 else "."
    caption += about_marks(arrangement, _shown_metrics(arrangement), "in its column")
    if any(0 < len(setting.counted) < len(setting.runs) for setting in study.compared):
        caption += " A cell says if it lacks seeds. Diverged runs are in no mean."
    caption += "" if arrangement.column_keys else summary.about_target(study)
    return _laid_out(arrangement, columns, caption + summary.about_tuning(study))


def differences_table(study: Study) -> ResultTable | None:
    """None without a baseline."""
    arrangement = Arrangement(study)
    if (first := arrangement.baseline(study.compared[0])) is None:
        return None
    columns = [_differences(arrangement, metric) for metric in _shown_metrics(arrangement)]
    caption = (
        f"{_subject(arrangement, columns)} {summary.when_scored(study)}, minus that of "
        f"{arrangement.row(first)} with the same seed: the mean and its {CONFIDENCE:.0%} "
        "confidence interval. Bold: the interval excludes zero."
    )
    if any(setting.diverged for setting in study.compared):
        caption += " Seeds on which either diverged are left out, and then nothing is bold."
    return _laid_out(arrangement, columns, caption, without=arrangement.row(first))


@dataclass(frozen=True)
class _Column:
    title: str
    cell: Callable[[Setting], str]


def _as_in_details(study: Study, column: summary.FigureColumn) -> _Column:
    texts = {id(s): column.text(row, len(s.counted)) for row, s in enumerate(study.compared)}
    return _Column(column.title, lambda setting: texts[id(setting)])


def _shown_metrics(arrangement: Arrangement) -> list[str]:
    """Where settings fill the columns, there is room for one metric."""
    metrics = arrangement.study.metrics
    return metrics[:1] if arrangement.column_keys else metrics


def _subject(arrangement: Arrangement, columns: list[_Column]) -> str:
    return columns[0].title if arrangement.column_keys and columns else "Results"


def _results(arrangement: Arrangement, metric: str) -> _Column:
    study, written = arrangement.study, _Notation.of(arrangement.study, metric)

    def cell(setting: Setting) -> str:
        if not (values := setting.values(metric)):
            return _without_result(setting)
        if math.inf in values:
            return "infinite"
        text = written(fmean(values)) + (f" ± {written(stdev(values))}" if values[1:] else "")
        return marked(text + setting.shortfall(len(values)), arrangement, setting, metric)

    return _Column(written.title(study.metric_label(metric)), cell)


def _without_result(setting: Setting) -> str:
    if setting.diverged == len(setting.runs):
        return "diverged"
    return "-" + (setting.shortfall(0) if setting.diverged else "")


def _differences(arrangement: Arrangement, metric: str) -> _Column:
    study, written = arrangement.study, _Notation.of(arrangement.study, metric)

    def cell(setting: Setting) -> str:
        baseline = arrangement.baseline(setting)
        assert baseline is not None
        if (difference := summary.against_baseline(arrangement, setting, metric)) is None:
            is_baselines_fault = baseline.diverged and setting.values(metric)
            return "baseline diverged" if is_baselines_fault else _without_result(setting)
        mean, margin = difference.mean, difference.margin
        text = written(mean, "+")
        if margin is not None:
            text += f" [{written(mean - margin, '+')}, {written(mean + margin, '+')}]"
        seeds = len(setting.runs)
        if lost := summary.diverged_pairs(setting, baseline):
            return f"{text} ({lost} of {seeds} diverged)"
        if (pairs := len(setting.by_seed(metric).keys() & baseline.by_seed(metric))) < seeds:
            text += f" ({pairs} of {seeds})"
        return text if margin is None or difference.may_be_zero else Bold(text)

    return _Column(written.title(study.metric_label(metric)), cell)


def _laid_out(
    arrangement: Arrangement, columns: list[_Column], caption: str, without: str | None = None
) -> ResultTable:
    cells: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    titles: dict[str, None] = {}
    for setting in arrangement.study.compared:
        if (name := arrangement.row(setting)) != without:
            row = cells[arrangement.block(setting)][name]
            for column in columns:
                titles[title := arrangement.column(setting) or column.title] = None
                row[title] = column.cell(setting)
    has_blocks = bool(arrangement.block_keys)
    blocks = [
        [
            [*[block * (number == 0)] * has_blocks, name, *(row.get(t, "-") for t in titles)]
            for number, (name, row) in enumerate(rows.items())
        ]
        for block, rows in cells.items()
    ]
    header = [*["Setting"] * has_blocks, arrangement.row_title, *titles]
    return ResultTable(header, blocks, 1 + has_blocks, caption)
