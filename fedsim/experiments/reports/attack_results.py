"""Finding the attacks that were made on a study's runs."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError
from fedsim.core.storage.documents import read_document
from fedsim.experiments.reports.study import Study
from fedsim.experiments.run_folder import RunFolder, is_number

_RESULT = "result.json"
_SCORES = {
    "recovered": "Samples recovered",
    "exact": "Images exact",
    "best_psnr": "Best PSNR (dB)",
    "median_psnr": "Median PSNR (dB)",
    "psnr": "Mean PSNR (dB)",
    "psnr_capped": "Mean PSNR, each capped at 40",
    "ssim": "SSIM",
    "best_mse": "Least squared error",
    "median_mse": "Median squared error",
    "mse": "Mean squared error",
    "label_accuracy": "Label accuracy",
    "word_precision": "Word precision",
    "word_recall": "Word recall",
    "word_order": "Words in their place",
    "rouge_1": "ROUGE-1",
    "rouge_2": "ROUGE-2",
    "auc": "Area under the ROC curve",
    "tpr_at_1_percent": "Members found at 1% false alarms",
}


@dataclass(frozen=True)
class Attack:
    title: str
    result: Mapping[str, Any]
    picture: Path
    shows_samples: bool = False
    """Whether a page may have what was recovered, and the truth beside it."""

    @property
    def scores(self) -> list[list[str]]:
        return score_rows(self.result)

    @property
    def columns(self) -> list[list[str]]:
        return column_rows(self.result)


def score_rows(result: Mapping[str, Any]) -> list[list[str]]:
    """Each score's name, its value, and that of the blind guess."""
    blind = result.get("blind_scores") or result.get("blind_guess", {})
    return [
        [title, *(f"{own[key]:.4g}" if key in own else "" for own in (result, blind))]
        for key, title in _SCORES.items()
        if is_number(result.get(key))
    ]


def column_rows(result: Mapping[str, Any]) -> list[list[str]]:
    """For each column of a table: its name, the kind of score, the score and the blind one."""
    return [
        [name, title, f"{scores[key]:.4g}", f"{scores[f'blind_{key}']:.4g}"]
        for name, scores in result.get("columns", {}).items()
        for key, title in (("error", "mean error"), ("accuracy", "accuracy"))
        if key in scores
    ]


def find_attacks(study: Study, named: list[Path]) -> Iterator[Attack]:
    """The attacks inside the runs, those beside the study on its updates, and `named`.

    A report gets handed on, so only those that were asked for by name show samples.
    """
    for folder in named:
        if not (folder / _RESULT).is_file():
            raise InputError(f"--attack {folder}: it has no {_RESULT}. Name an attack's folder.")
    runs = [run.folder.resolve() for run in study.runs]
    inside = {path: run.name for run in runs for path in _results_near(run)}
    asked_for = {(folder / _RESULT).resolve(): "" for folder in named}
    certain = asked_for | inside
    for path in sorted({*certain, *_results_near(study.folder.resolve().parent)}):
        try:
            result = read_document(path)
        except InputError:
            if path in certain:
                raise
            continue
        run = next((run.name for run in runs if _is_on(result, run)), certain.get(path))
        if "threat_model" in result and run is not None:
            which = (f"{part} {result[part]}" for part in ("round", "client") if part in result)
            title = ", ".join(
                filter(None, [str(result.get("method")), *which, run * study.is_sweep])
            )
            picture = "roc.png" if "auc" in result else "reconstruction.png"
            yield Attack(title, result, path.with_name(picture), path in asked_for)


def _is_on(result: dict[str, Any], run: Path) -> bool:
    """Compare the update's checksum, since folders are moved and their names reused."""
    round, client = result.get("round"), result.get("client")
    if not (isinstance(round, int) and isinstance(client, int)):
        return False
    update = RunFolder(run).update(round, client)
    digest = update.is_file() and hashlib.sha256(update.read_bytes()).hexdigest()
    return bool(digest == result.get("update_sha256"))


def _results_near(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [*folder.glob(f"*/{_RESULT}"), *folder.glob(f"*/*/{_RESULT}")]
    return []
