"""Recovered samples beside the true ones."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.figures import panels
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec

from ..cases.case import Case
from ..cases.whole_rows import TOLERANCE, RowMeasure
from .table_picture import MOST_ROWS, draw_table

_MAX_SHOWN = 30
_COLUMNS = 10
_MAX_NAMED_FEATURES = 30


def show_image(axes: Any, image: Tensor) -> None:
    axes.imshow(
        image.permute(1, 2, 0).squeeze(2).numpy(),
        cmap="gray",
        vmin=0,
        vmax=1,
        interpolation="nearest",
    )
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def draw_reconstruction(
    found: Samples,
    truth: Samples | None,
    each: list[dict[str, Any]],
    case: Case,
    title: str,
    path: Path,
    tolerance: float = TOLERANCE,
) -> None:
    """`each` has the scores of each true sample. The most exposed samples come first."""
    space, sets = case.view.space, {"recovered": found}
    spec, most = space.spec, MOST_ROWS if space.spec.kind == "table" else _MAX_SHOWN
    order = np.lexsort(([s["mse"] for s in each], [not s.get("recovered") for s in each]))
    each = [each[place] for place in order]
    if truth is not None:
        sets = {"true": truth[order], "recovered": found[np.array([s["guess"] for s in each])]}
    if len(found) > most:
        title += f" (the {'best' if each else 'first'} {most} of {len(found):,})"
    sets = {name: samples[:most] for name, samples in sets.items()}
    if spec.kind == "image":
        notes = ["exact" if scores["exact"] else f"{scores['psnr']:.1f} dB" for scores in each]
        _draw_images(sets, notes, spec, title, path)
    elif spec.kind == "table":
        measure = RowMeasure.of(space, case.public, tolerance)
        draw_table(sets["recovered"], sets.get("true"), space, measure, title, path)
    else:
        _draw_rows(sets, spec, title, path)


def _draw_images(
    sets: dict[str, Samples], notes: list[str], spec: DataSpec, title: str, path: Path
) -> None:
    count = len(sets["recovered"])
    columns = min(count, _COLUMNS)
    size = (max(1.25, 4 / columns), 1.5)
    with panels(path, title, len(sets) * -(-count // columns), columns, size) as grid:
        for axes in grid.flat:
            axes.set_visible(False)
        for offset, (name, samples) in enumerate(sets.items()):
            for number, (image, label) in enumerate(zip(*samples.tensors, strict=True)):
                axes = grid[len(sets) * (number // columns) + offset, number % columns]
                axes.set_visible(True)
                show_image(axes, image)
                axes.set_ylabel("" if number % columns else name)
                axes.set_title(spec.classes[label] if spec.classes else "", fontsize="small")
                axes.set_xlabel(notes[number] if offset else "", fontsize="small")


def _draw_rows(sets: dict[str, Samples], spec: DataSpec, title: str, path: Path) -> None:
    reach = float(torch.quantile(next(iter(sets.values())).inputs.abs().float(), 0.98)) or 1
    with panels(path, title, 1, len(sets)) as grid:
        for axes, (name, samples) in zip(grid[0], sets.items(), strict=True):
            shown = axes.imshow(
                samples.inputs.flatten(1).numpy(),
                cmap="RdBu_r",
                vmin=-reach,
                vmax=reach,
                aspect="auto",
            )
            axes.set(
                title=name, ylabel="Sample", yticks=range(0, len(samples), 1 + len(samples) // 10)
            )
            if 0 < len(spec.features) <= _MAX_NAMED_FEATURES:
                axes.set_xticks(range(len(spec.features)), spec.features, rotation=60, ha="right")
        axes.figure.colorbar(shown, label="Input, as the model takes it")
