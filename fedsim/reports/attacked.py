"""Finding the attacks that were made on a study's runs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.errors import InputError
from fedsim.reports.records import is_number
from fedsim.reports.study import Study
from fedsim.storage.folder import RunFolder

_RESULT = "result.json"
_SCORES = {
    "psnr": "PSNR (dB)",
    "ssim": "SSIM",
    "mse": "Mean squared error",
    "label_accuracy": "Label accuracy",
    "word_precision": "Word precision",
    "word_recall": "Word recall",
}


@dataclass(frozen=True)
class Attack:
    title: str
    result: dict[str, Any]
    picture: Path

    @property
    def scores(self) -> list[list[str]]:
        blind = self.result.get("blind_guess", {})
        return [
            [title, *(f"{own[key]:.4g}" if key in own else "" for own in (self.result, blind))]
            for key, title in _SCORES.items()
            if is_number(self.result.get(key))
        ]


def attacks_on(study: Study, named: list[Path]) -> Iterator[Attack]:
    """Those inside the runs, those beside the study that name one of its runs, and `named`."""
    for folder in named:
        if not (folder / _RESULT).is_file():
            raise InputError(f"--attack {folder}: it has no {_RESULT}. Name an attack's folder.")
    runs = {str(run.folder.resolve()): run.folder.name for run in study.runs}
    inside = [path for run in runs for path in _results_near(Path(run))]
    certain = {path.resolve() for path in [*inside, *(folder / _RESULT for folder in named)]}
    for path in sorted(certain | set(_results_near(study.folder.resolve().parent))):
        try:
            result = RunFolder(path.parent).read_json(path)
        except InputError:
            if path in certain:
                raise
            continue
        run = runs.get(str(result.get("run")))
        if "threat_model" in result and (run or path in certain):
            which = (f"{part} {result[part]}" for part in ("round", "client") if part in result)
            run = next((runs[str(up)] for up in path.parents if str(up) in runs), run)
            title = ", ".join([str(result.get("method")), *which, *[run or ""] * study.is_sweep])
            yield Attack(title.rstrip(", "), result, path.with_name("reconstruction.png"))


def _results_near(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [*folder.glob(f"*/{_RESULT}"), *folder.glob(f"*/*/{_RESULT}")]
    return []
