"""An audit's figures, as rows of text under a header."""

from collections.abc import Iterable
from typing import Any

from fedsim.experiments.reports.labels import metric_label

from ..reporting.findings import added_by_class
from .level import QUALITY, Level

LABELS = {
    "epsilon": "Proven epsilon",
    "empirical_epsilon": "Empirical epsilon",
    "final_model_auc": "Final model's AUC",
    "membership_auc": "Membership AUC",
    "tpr_at_1_percent": "Found at 1%",
    "psnr_capped": "PSNR (dB, capped at 40)",
    "blind_psnr_capped": "Blind PSNR",
    "mse": "Squared error",
    "blind_mse": "Blind error",
    "blind_word_recall": "Blind recall",
    "recovered": "Samples recovered",
    "blind_recovered": "Blind count",
    "planted_recovered": "Read by a lying server",
}


def label(name: str) -> str:
    return LABELS.get(name) or metric_label(name)


def run_table(levels: list[Level]) -> list[list[str]]:
    return _table(map(_of_run, levels))


def phase_table(levels: list[Level]) -> list[list[str]]:
    return _table(
        {"noise": level.noise, "attacked": name} | _headline(level.figures_of(results))
        for level in levels
        for name, results in level.phases.items()
    )


def class_table(levels: list[Level]) -> list[list[str]]:
    return _table(
        {"noise": level.noise, "class": name, **own}
        for level in levels
        for name, own in added_by_class(r.get("by_class", {}) for r in level.strongest).items()
    )


def update_table(levels: list[Level]) -> list[list[str]]:
    return _table(
        _among(row, ("noise", "round", "rounds", "client")) | _headline(row)
        for level in levels
        for row in level.update_rows()
    )


def _of_run(level: Level) -> dict[str, Any]:
    figures = level.figures
    tests = "epsilon", "empirical_epsilon", "membership_auc", "tpr_at_1_percent", "final_model_auc"
    row = {"noise": level.noise} | level.utility | _among(figures, tests)
    if level.is_at_ceiling:
        row["empirical_epsilon"] = f"{level.empirical_epsilon:.3g} (the ceiling)"
    if (lie := level.planting) is not None:
        blind = lie["blind_scores"]["recovered"]
        row["planted_recovered"] = f"{lie['recovered']:,} of {lie['samples']:,} (blind {blind:,})"
    return row


def _headline(figures: dict[str, float]) -> dict[str, Any]:
    quality = next((name for name in QUALITY if name in figures), "")
    shown = _among(figures, ("membership_auc", quality, f"blind_{quality}"))
    if "recovered" in figures:
        shown["recovered"] = f"{figures['recovered']:,} of {figures['samples']:,}"
        shown["blind_recovered"] = figures["blind_recovered"]
    return shown


def _among(figures: dict[str, float], names: Iterable[str]) -> dict[str, Any]:
    return {name: figures[name] for name in names if name in figures}


def _table(given: Iterable[dict[str, Any]]) -> list[list[str]]:
    rows = list(given)
    names = list(dict.fromkeys(name for row in rows for name in row))
    return [[*map(label, names)], *([_cell(row.get(name, "-")) for name in names] for row in rows)]


def _cell(value: float | str) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
