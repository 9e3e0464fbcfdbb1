"""audit.png, with each measure against the noise, and examples.png."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from fedsim.core.figures import COLOURS, panels
from fedsim.core.storage.tensor_files import load_tensors

from ..cases.recorded import RecordedRun
from ..reporting.pictures import show_image
from .level import QUALITY, UTILITY, Level, owners_of
from .tables import label

_SHOWN_IMAGES = 4
_COLUMNS = 3
_BLIND = {"color": COLOURS[-1], "linestyle": "--", "marker": "_", "markersize": 12}
_LEGEND_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "ncols": 2}


def draw_audit(levels: list[Level], title: str, path: Path) -> None:
    known = {name for level in levels for name in level.figures}
    drawers: list[Callable[[Any], None]] = [partial(_epsilons, levels)]
    for choices in (UTILITY, ["membership_auc"], QUALITY, ["recovered"]):
        if name := next((name for name in choices if name in known), None):
            drawers.append(partial(_utility if name in UTILITY else _by_phase, levels, name))
    with panels(path, title, math.ceil(len(drawers) / _COLUMNS), _COLUMNS, (3.7, 3.7)) as grid:
        for axes, draw in zip(grid.flat, drawers, strict=False):
            draw(axes)
        for axes in grid.flat[len(drawers) :]:
            axes.set_visible(False)


def _plot(axes: Any, levels: list[Level], values: list[float | None], **style: Any) -> None:
    if any(value is not None for value in values):
        shown = [math.nan if value in (None, math.inf) else value for value in values]
        axes.plot([f"{level.noise:g}" for level in levels], shown, **{"marker": "o"} | style)
        axes.set(xlabel="Noise multiplier", xlim=(-0.3, len(levels) - 0.7))
        axes.grid(True)


def _utility(levels: list[Level], name: str, axes: Any) -> None:
    _plot(axes, levels, [level.figures.get(name) for level in levels], color=COLOURS[0])
    axes.set_ylabel(f"{label(name)} after round {levels[0].summary['rounds']}")


def _epsilons(levels: list[Level], axes: Any) -> None:
    proven, shown = [x.epsilon for x in levels], [x.empirical_epsilon for x in levels]
    finite = [0.0, *(value for value in (*proven, *shown) if value and value < math.inf)]
    _plot(axes, levels, [*proven], color=COLOURS[0], label="proven: at most")
    measured = [None if x.is_at_ceiling else x.empirical_epsilon for x in levels]
    ceilings = [x.empirical_epsilon if x.is_at_ceiling else None for x in levels]
    _plot(axes, levels, measured, color=COLOURS[1], label="canaries: at least")
    arrows = {"marker": "^", "fillstyle": "none", "linestyle": ""}
    _plot(axes, levels, ceilings, color=COLOURS[-1], label="more than canaries can show", **arrows)
    top = 10 * max(1, *finite)
    for place, value in enumerate(proven):
        if value == math.inf:
            axes.text(place, top, "\u221e", color=COLOURS[0], size="xx-large", ha="center")
    is_seeded = any(level.summary["privacy"].get("simulated") for level in levels)
    axes.set(yscale="symlog", ylabel="Epsilon" + " (simulated)" * is_seeded, ylim=(0, 3 * top))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(**_LEGEND_BELOW | {"ncols": 1})


def _by_phase(levels: list[Level], name: str, axes: Any) -> None:
    phases = dict.fromkeys(phase for level in levels for phase in level.phases)
    for phase, colour in zip(phases, COLOURS, strict=False):
        values = [level.figures_of(level.phases.get(phase, [])).get(name) for level in levels]
        _plot(axes, levels, values, color=colour, label=phase)
    if name == "recovered":
        each = [level.figures.get(name) for level in levels]
        _plot(axes, levels, each, color=COLOURS[-2], fillstyle="none", label="best of each")
        lies = [level.figures.get("planted_recovered") for level in levels]
        _plot(axes, levels, lies, color=COLOURS[3], marker="s", label="a lying server")
    blind = [level.figures.get(f"blind_{name}") for level in levels]
    if name == "membership_auc":
        final = [level.figures.get("final_model_auc") for level in levels]
        _plot(axes, levels, final, color=COLOURS[-2], marker="s", label="final model")
        blind = [0.5] * len(levels)
    _plot(axes, levels, blind, label="blind guess", **_BLIND)
    low, high = axes.get_ylim()
    if name == "membership_auc":  # or chance's wobble would fill the panel
        axes.set_ylim(min(low, 0.4), 1.03)
    if name == "recovered":
        axes.set_ylim(-0.04 * max(high, 1), max(high, 1.04))
        axes.locator_params(axis="y", integer=True)
    axes.set_ylabel(label(name))
    axes.legend(**_LEGEND_BELOW)


def draw_examples(levels: list[Level], path: Path) -> None:
    """Some images of the last attacked update, and their partners at each level."""
    last = next(level for level in levels if level.attacks)
    shown = last.attacks[-1]
    round, client = shown["round"], min(owners_of(shown))
    truth = RecordedRun(last.run.path, {}).truth(round, client)
    assert truth is not None
    strips = {"true": truth.inputs[:_SHOWN_IMAGES]}
    for level in levels:
        for result in level.strongest:
            if owners_of(result) == owners_of(shown):
                stored = Path(result["folder"], "reconstruction.safetensors")
                partners = [
                    sample["guess"] for sample in result["each_sample"][: len(strips["true"])]
                ]
                found = load_tensors(stored, "Remove its folder.")["inputs"]
                strips[f"noise {level.noise:g}"] = found[partners]
    framed = [functional.pad(images, (0, 1, 0, 1), value=1) for images in strips.values()]
    mosaic = torch.cat([torch.cat(list(images), dim=2) for images in framed], dim=1)
    places = [(n + 0.5) * framed[0].shape[2] - 1 for n in range(len(strips))]
    title = f"Client {client}, under the strongest attack"
    with panels(path, title, 1, 1, (3.7, 0.9 * len(strips))) as ((axes,),):
        show_image(axes, mosaic)
        axes.set_yticks(places, list(strips))
