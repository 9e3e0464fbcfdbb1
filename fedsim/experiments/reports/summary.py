"""A study's table of results: for the terminal and the page, as CSV, and as LaTeX."""

import math
import re
import unicodedata
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from fedsim.data.tables.writer import to_csv
from fedsim.experiments.reports.labels import metric_label
from fedsim.experiments.reports.study import Setting, Study, format_value, higher_is_better
from fedsim.experiments.run_folder import series

_OPTIONAL_COLUMNS = ("worst_tenth", "round_seconds")  # left out where a page's width is short
_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {c: f"{{{c}}}" for c in "[]*"}
_LATEX |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': "''",
    "±": r"$\pm$",
}
# pdfLaTeX has no Greek in text, and names of settings often do.
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_GREEK += " mathit{o} pi rho varsigma sigma tau upsilon phi chi psi omega"
_LATEX |= {chr(0x3B1 + k): f"$\\{name}$" for k, name in enumerate(_GREEK.split())}
# What LaTeX sets in any font encoding: these letters, and plain ones with one such accent.
_SAFE = re.compile("[ -~ßæÆøØœŒłŁ°]|[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    values: list[list[float]]
    """For each setting, the value of each of its seeds."""
    is_count: bool = False
    """Whether it counts rounds or seconds to the target, which a seed may never reach."""

    def text(self, row: int, seeds: int) -> str:
        values = self.values[row]
        if not values:
            return "never" if self.is_count and seeds else "-"
        if math.inf in values:
            return "infinite"
        if self.is_count:
            mean = f"{fmean(values):.3g}" if fmean(values) < 100 else f"{fmean(values):,.0f}"
            return mean + (f" ({len(values)} of {seeds})" if len(values) < seeds else "")
        if len(values) == 1:
            return f"{values[0]:#.4g}"
        mean_value, spread = fmean(values), stdev(values)
        if 1e4 <= abs(mean_value) < 1e7:
            return f"{mean_value:,.0f} ± {spread:,.0f}"
        if not 1e-3 <= abs(mean_value) < 1e4:
            return f"{mean_value:.3e} ± {spread:.1e}"
        decimals = max(0, 3 - math.floor(math.log10(abs(mean_value))))  # log10 may round up to 4
        return f"{mean_value:.{decimals}f} ± {spread:.{decimals}f}"


def columns(study: Study) -> list[Column]:
    settings, found = study.compared, []
    worst = f"worst_tenth_{study.metrics[0].rpartition('_')[2]}" if study.metrics else ""
    spread = [f"{metric}_{of}" for metric in study.metrics[:1] for of in ("mean", "worst_tenth")]
    wanted = [*study.metrics[:1], *spread, *study.metrics[1:]]
    wanted += [] if study.settings.against else [worst, "epsilon"]
    if any(any(setting.values("void_rounds")) for setting in settings):
        wanted.append("void_rounds")
    for metric in filter(study.has, dict.fromkeys(wanted)):
        found.append(
            Column(metric, metric_label(metric), [study.values(s, metric) for s in settings])
        )
    if "simulated_seconds" in study.logged and "simulated_seconds" not in wanted:
        means = [
            [fmean(series(r.rows, "simulated_seconds").values() or [0]) for r in s.counted]
            for s in settings
        ]
        found.append(Column("round_seconds", metric_label("simulated_seconds"), means))
    if study.settings.budget:
        for key, title, cost in (
            ("rounds", "Rounds", ()),
            ("gradients", "Gradients", ("gradient_evaluations",)),
        ):
            spent = [
                [max(r.cumulative_cost(*cost).values(), default=0) for r in s.counted]
                for s in settings
            ]
            found.append(Column(f"{key}_spent", title, spent, is_count=True))
    if study.target is not None:
        costs = {"rounds": [], "simulated_seconds": ["simulated_seconds"]}
        for name, keys in costs.items():
            if set(keys) <= set(study.logged):
                title = f"{name.replace('_', ' ').capitalize()} to {study.target:g}"
                values = [study.costs_to_target(setting, *keys) for setting in settings]
                found.append(Column(f"{name}_to_target", title, values, is_count=True))
    return found


def names(study: Study, setting: Setting) -> dict[str, Any]:
    """What a row says of its setting, by column."""
    cells = {"method": setting.variant} if setting.variant else {}
    cells |= setting.point
    if any(other.tuned for other in study.compared):
        cells["chosen"] = study.describe(setting.tuned)
    return cells or {"scenario": study.name}


def as_lines(study: Study, brief: bool = False) -> list[list[str]]:
    """A header, then a row for each setting."""
    found, keys = columns(study), names(study, study.compared[0])
    if brief:
        found = [
            c for c in found if c.key in study.metrics or not c.key.startswith(_OPTIONAL_COLUMNS)
        ]
    lines = [
        [
            *(study.short(key).replace("_", " ").capitalize() for key in keys),
            "n",
            *(c.title for c in found),
        ]
    ]
    for row, setting in enumerate(study.compared):
        counted, seeds = len(setting.counted), len(setting.runs)
        n = str(seeds) if counted == seeds else f"{counted} of {seeds}"
        labels = map(format_value, names(study, setting).values())
        lines.append([*labels, n, *(column.text(row, counted) for column in found)])
    return lines


def tuning_lines(study: Study) -> list[list[str]]:
    """Each candidate's result on the validation samples. Its test result is not shown."""
    lines = [["Setting", "Tried", "n", "Validation", ""]]
    for tried, best in zip(study.candidates, study.compared, strict=True):
        name = ", ".join(filter(None, [best.variant, study.describe(best.point)]))
        for one in tried if best.tuned else []:
            found = one.validation()
            result = f"{found[0].rpartition('_')[2]} {found[1]:#.4g}" if found else "-"
            mark = "chosen" if one is best else ""
            lines.append([name, study.describe(one.tuned), str(len(one.counted)), result, mark])
    return lines


def caption(study: Study, brief: bool = False) -> str:
    when = "over the second half of a run" if study.settings.against else "after the last round"
    if study.settings.budget:
        when = f"at the last evaluation within {study.settings.budget:,} gradient evaluations"
    text = f"Values {when}."
    if study.is_sweep:
        text = f"Mean ± standard deviation {when}, over the n seeds that completed."
    keys = [column.key for column in columns(study)]
    if not brief and any(key.startswith("worst_tenth") for key in keys):
        text += " The worst tenth is of the clients, each scored on its own training samples."
    if any(key.startswith("personal_") for key in keys):
        text += " Personal figures are of each client's model on its own test part: pooled over the"
        text += " samples, or as the mean or the worst tenth of the clients."
    if study.target is not None:
        side = "at least" if higher_is_better(study.metrics[0]) else "at most"
        text += f" The target is a {study.metrics[0].replace('_', ' ')} of {side} {study.target:g}."
    if any(setting.tuned for setting in study.compared):
        text += " Tuned values were chosen on validation samples."
    return text


def as_csv(study: Study) -> str:
    found, rows = columns(study), []
    for number, setting in enumerate(study.compared):
        row = names(study, setting) | {"n": len(setting.counted), "seeds": len(setting.runs)}
        row["diverged"] = sum(run.status == "diverged" for run in setting.runs)
        row["failed"] = sum(run.status == "failed" for run in setting.runs)
        for column in found:
            values = column.values[number]
            row[f"{column.key}_mean"] = fmean(values) if values else None
            row[f"{column.key}_std"] = (
                stdev(values) if len(values) > 1 and math.inf not in values else None
            )
        if study.target is not None:
            row |= {"target": study.target, "reached": len(study.costs_to_target(setting))}
        for cost in ("local_epochs", "gradient_evaluations", "bytes_up", "bytes_down"):
            totals = [sum(series(run.rows, cost).values()) for run in setting.counted]
            row[f"total_{cost}"] = fmean(totals) if totals else None
        rows.append(row)
    return to_csv(rows)


def metrics_csv(study: Study) -> str:
    """Every number of every round of the compared runs."""
    return to_csv(
        names(study, setting)
        | {"seed": run.seed, "status": run.status}
        | {key: row.get(key) for key in run.logged}
        for setting in study.compared
        for run in setting.runs
        for row in run.rows
    )


def as_latex(study: Study) -> str:
    header, *rows = as_lines(study, brief=True)
    left = len(names(study, study.compared[0]))
    # Headings on two lines keep the table within a page's width.
    titles = [_two_lines(title) for title in header[left:]]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        f"% {' '.join(caption(study, brief=True).replace('±', '+-').split())}",
        r"{\small\setlength{\tabcolsep}{4pt}%",
        f"\\begin{{tabular}}{{{'l' * left}{'r' * len(titles)}}}",
        r"\toprule",
        " & ".join([*map(_latex, header[:left]), *titles]) + r" \\",
        r"\midrule",
        *(" & ".join(map(_latex, row)) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def _two_lines(title: str) -> str:
    spaces = [found.start() for found in re.finditer(" ", title)]
    if len(title) < 14 or not spaces:
        return _latex(title)
    cut = min(spaces, key=lambda place: abs(place - len(title) / 2))
    return f"\\shortstack[r]{{{_latex(title[:cut])}\\\\{_latex(title[cut + 1 :])}}}"


def _latex(text: str) -> str:
    """A character that pdfLaTeX could not set is given by its number."""
    escaped = "".join(
        _LATEX.get(c) or (c if _is_safe(c) else f"{{[}}U+{ord(c):04X}{{]}}")
        for c in " ".join(unicodedata.normalize("NFC", text).split())
    )
    return re.sub(r"-(?=-)", "-{}", escaped)


def _is_safe(character: str) -> bool:
    return ord(character) < 0x180 and bool(_SAFE.fullmatch(unicodedata.normalize("NFD", character)))
