"""A regression on one or two inputs: the true function, the model, and the training points."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsim.core.figures import COLOURS, panels
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec

_MAX_POINTS = 10_000


def can_draw_fit(spec: DataSpec) -> bool:
    is_function = spec.kind in ("table", "tensor") and len(spec.targets) == 1 and not spec.classes
    return is_function and spec.input_shape in ((1,), (2,))


def draw_fit(
    model: Callable[[Tensor], Tensor],
    train: Samples,
    held_out: Samples,
    spec: DataSpec,
    title: str,
    path: Path,
) -> None:
    train, held_out = (s[:: 1 + len(s) // _MAX_POINTS] for s in (train, held_out))
    outputs = model(held_out.inputs.clone())
    inputs, known = (spec.input_scaling.undo(s.inputs).numpy() for s in (held_out, train))
    truth, fitted, taught = (
        spec.target_scaling.undo(values.reshape(-1, 1))[:, 0].numpy()
        for values in (held_out.targets, outputs.to(torch.float64), train.targets)
    )
    size = float(np.clip(2000 / len(train), 1, 25))
    if spec.input_shape == (1,):
        with panels(path, title, 1, 1, size=(6.5, 4.0)) as grid:
            axes, order = grid[0, 0], np.argsort(inputs[:, 0])
            axes.scatter(inputs, truth, s=4, c=COLOURS[7], linewidths=0, label="evaluated samples")
            axes.plot(inputs[order], fitted[order], c=COLOURS[0], label="model")
            axes.scatter(known, taught, s=size, c=COLOURS[1], zorder=3, label="training samples")
            axes.set(xlabel=spec.axes[0], ylabel=spec.targets[0])
            axes.legend()
        return
    with panels(path, title, 1, 2, size=(4.6, 4.0)) as grid:
        shown = {"Evaluated samples; training ones in black": truth, "Model": fitted}
        for axes, (name, values) in zip(grid[0], shown.items(), strict=True):
            shading = axes.scatter(
                *inputs.T, c=values, s=14, marker="s", vmin=truth.min(), vmax=truth.max()
            )
            axes.set(xlabel=spec.axes[0], ylabel=spec.axes[1])
            axes.set_title(name, fontsize="medium")
        grid[0, 0].scatter(*known.T, s=size, c="black")
        axes.figure.colorbar(shading, label=spec.targets[0])
