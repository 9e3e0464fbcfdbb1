"""`fedsim predict`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim.data.spec import DataSpec
from fedsim.experiments.serving.new_inputs import read_inputs
from fedsim.experiments.serving.predictor import Predictor


def predictions(predictor: Predictor, inputs: Path, encoding: str | None) -> list[dict[str, Any]]:
    """A row for each input."""
    model, spec = predictor.model, predictor.spec
    new = read_inputs(inputs, predictor, encoding)
    with torch.no_grad():
        batches = model.predictions(spec.prepare(new.samples, model.layout.dtype))
        rows = [row for outputs, _ in batches for row in _rows(predictor.decide(outputs), spec)]
    return [{new.called: name} | row for name, row in zip(new.names, rows, strict=True)]


def _rows(found: dict[str, Tensor], spec: DataSpec) -> Iterator[dict[str, Any]]:
    for place, prediction in enumerate(found["prediction"].tolist()):
        if not spec.classes:
            several = (f"prediction_{name}" for name in spec.targets)
            yield dict(
                zip(several if spec.targets[1:] else ["prediction"], prediction, strict=True)
            )
            continue
        # A module may have more outputs than the data has classes.
        label = spec.classes[prediction] if prediction < len(spec.classes) else ""
        row: dict[str, Any] = {"prediction": _number_or_text(label)}
        if "probabilities" in found:
            row["probability"] = round(found["probabilities"][place, prediction].item(), 6)
        yield row


def _number_or_text(label: str) -> int | str:
    """A class such as -1 is no formula, and needs no apostrophe."""
    return int(label) if label.removeprefix("-").isdecimal() and str(int(label)) == label else label
