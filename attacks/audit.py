"""An audit: accuracy, epsilon and reconstruction quality at several levels of noise."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fedsim.core.errors import InputError, RunError
from fedsim.core.figures import COLOURS, fit_scale, panels
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.documents import read_document
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.tables.writer import to_csv
from fedsim.experiments.run_folder import FINISHED, RunFolder
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.sweeps.sweep import Sweep
from fedsim.federation.stages.recording.store import recorded

from .api import attack, choose_method
from .cases import recorded_case
from .pictures import show_image
from .scoring import pairing

logger = logging.getLogger(__name__)

_NOISE = "privacy.noise_multiplier"
_DEFAULT_LEVELS = [0, 0.003, 0.01, 0.1, 1]
_UTILITY = ("test_accuracy", "test_rmse", "train_accuracy", "train_rmse", "test_loss", "train_loss")
_ATTACK_SCORES = ("psnr", "ssim", "mse", "label_accuracy", "word_recall", "word_precision")
_SHOWN_IMAGES = 4


@dataclass(frozen=True)
class Level:
    figures: dict[str, float]
    example: tuple[Tensor, Tensor] | None
    """Some true images of the first attacked update, and their partners."""


def run_audit(
    scenario: str,
    overrides: dict[str, Any],
    levels: list[Any] | None,
    out: Path | None,
    method: str,
    options: dict[str, Any],
) -> tuple[list[dict[str, float]], Path]:
    """Return each level's metrics, and the folder. A rerun does only what is missing."""
    options = choose_method(method, options).model_dump()
    draft = Draft.read(scenario)
    for key, value in overrides.items():
        draft.override(key, value)
    privacy, record = draft.values.get("privacy", {}), draft.values.get("record", {})
    forced: dict[str, Any] = {
        "sweep": None,
        "privacy.epsilon": None,
        _NOISE: 0,
        "record.truth": True,
        f"sweep.over.{_NOISE}": levels or _DEFAULT_LEVELS,
    }
    forced |= {} if "noise_at" in privacy else {"privacy.noise_at": "client"}
    forced |= {} if {"clients", "rounds"} & set(record) else {"record.clients": [0]}
    out = out or Path("runs", f"{draft.name}-audit")
    with Sweep.planned(scenario, overrides | forced, out) as sweep:
        cells = sweep.run().cells
    for cell in cells:
        if RunFolder(out / cell.folder).status() not in FINISHED:
            raise RunError(f"The run {cell.folder} failed. {cell.error}")
    results = [
        _attack_level(RunFolder(out / cell.folder), cell.point[_NOISE], method, options)
        for cell in cells
    ]
    rows = [level.figures for level in results]
    write_atomically(out / "audit.csv", to_csv(rows))
    assert sweep.base.privacy is not None
    title = f"{sweep.base.name}: noise at the {sweep.base.privacy.noise_at}, attacked by {method}"
    _draw(results, title, out / "audit.png")
    return rows, out


def _attack_level(folder: RunFolder, noise: float, method: str, options: dict[str, Any]) -> Level:
    summary = folder.read_json(folder.summary)
    figures = {
        "noise": noise,
        "epsilon": math.inf if summary["epsilon"] is None else summary["epsilon"],
    }
    if summary["status"] == "completed":
        utility = next(name for name in _UTILITY if name in summary)
        figures[utility] = summary[utility]
    results = []
    for round, client in recorded(folder.path):
        out = folder.attacks / f"round-{round}-client-{client}-{method}"
        if not (out / "result.json").exists():
            logger.warning("Attacking round %d, client %d at noise %g.", round, client, noise)
            attack(
                folder.path,
                round=round,
                client=client,
                method=method,
                options=options,
                out=out,
                quiet=True,
            )
        results.append(read_document(out / "result.json"))
        if results[-1]["status"] != "completed" or results[-1]["options"] not in (options, {}):
            raise InputError(f"{out} holds a stopped attack, or one with other options. Remove it.")
    for name in _ATTACK_SCORES:
        if results and name in results[0]:
            figures[name] = fmean(result[name] for result in results)
    if "mse" in figures:
        quality = "psnr" if "psnr" in figures else "mse"
        figures[f"blind_{quality}"] = fmean(result["blind_guess"][quality] for result in results)
    return Level(figures, _example(folder, method) if "psnr" in figures else None)


def _example(folder: RunFolder, method: str) -> tuple[Tensor, Tensor]:
    case = recorded_case(folder.path, *recorded(folder.path)[0], {})
    assert case.truth is not None
    path = Path(f"{case.default_folder}-{method}", "reconstruction.safetensors")
    found, truth = load_tensors(path, "Remove its folder.")["inputs"], case.truth.inputs
    return truth[:_SHOWN_IMAGES], found[pairing(found, truth)][:_SHOWN_IMAGES]


def _draw(levels: list[Level], title: str, path: Path) -> None:
    rows = [level.figures for level in levels]
    names = ["epsilon"] + [
        name
        for choices in (_UTILITY, _ATTACK_SCORES)
        for name in [n for n in choices if any(n in r for r in rows)][:1]
    ]
    examples = [
        (f"noise {level.figures['noise']:g}", level.example) for level in levels if level.example
    ]
    with panels(path, title, 1, len(names) + bool(examples), (3.3, 3.4)) as grid:
        ticks = [f"{row['noise']:g}" for row in rows]
        for axes, name in zip(grid[0], names, strict=False):
            values = [row.get(name, math.nan) for row in rows]
            axes.plot(ticks, values, "o-", color=COLOURS[0], label="attack")
            if blind := [row[f"blind_{name}"] for row in rows if f"blind_{name}" in row]:
                axes.axhline(fmean(blind), color=COLOURS[1], linestyle="--", label="blind guess")
                axes.legend()
            label = {"epsilon": "epsilon (simulated; infinite at 0)", "psnr": "PSNR (dB)"}.get(
                name, name
            )
            axes.set(
                xlabel="Noise multiplier",
                ylabel=label.replace("_", " "),
                xlim=(-0.3, len(rows) - 0.7),
            )
            axes.grid()
        fit_scale(grid[0, 0].yaxis, [row["epsilon"] for row in rows if row["epsilon"] < math.inf])
        if examples:
            strips = {"true": examples[0][1][0]} | {name: found for name, (_, found) in examples}
            framed = [
                torch.nn.functional.pad(images, (0, 1, 0, 1), value=1) for images in strips.values()
            ]
            show_image(
                grid[0, -1], torch.cat([torch.cat(list(images), dim=2) for images in framed], dim=1)
            )
            height = framed[0].shape[2]
            grid[0, -1].set_yticks(
                [(n + 0.5) * height - 1 for n in range(len(strips))], list(strips)
            )
