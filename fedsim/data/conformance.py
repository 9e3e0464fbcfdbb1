"""Checking and converting a device's data to the federation's specification."""

import torch

from fedsim.core.errors import InputError, abridge
from fedsim.data.labels import find_labels
from fedsim.data.samples import SampleStore
from fedsim.data.source import RawData
from fedsim.data.spec import DataSpec


def conform_to_spec(raw: RawData, spec: DataSpec) -> RawData:
    """The same samples under `spec`, with its numbers for their classes."""
    if describe(raw.spec) != describe(spec):
        raise InputError(
            f"data: this device has {describe(raw.spec)}, and the federation takes "
            f"{describe(spec)}. Convert the data."
        )
    places = find_labels(raw.spec.classes, spec.classes, "data")
    exact = {name: number for number, name in enumerate(spec.classes)}  # characters differ by case
    numbers = torch.tensor(
        [exact.get(c, p) for c, p in zip(raw.spec.classes, places.tolist(), strict=True)]
    )

    def renumbered(samples: SampleStore) -> SampleStore:
        if not spec.classes or spec.positions:
            return samples
        present = samples.labels.unique()
        if unknown := [raw.spec.classes[k] for k in present[numbers[present] < 0].tolist()]:
            raise InputError(
                f"data: the federation has no class {abridge(map(repr, unknown))}, only "
                f"{abridge(spec.classes, 20)}. Rename or remove those samples."
            )
        return samples.relabelled(lambda labels: numbers[labels])

    test, validation = (held and renumbered(held) for held in (raw.test, raw.validation))
    return RawData(spec, renumbered(raw.train), test, texts=raw.texts, validation=validation)


def describe(spec: DataSpec) -> str:
    units = " in bytes" if spec.input_scaling.divisor == 255 else ""
    targets = "classes" if spec.classes else f"{spec.outputs} targets"
    targets = "its own tokens as targets" if spec.next_token else targets
    targets += " for each position" * bool(spec.positions and spec.target_shape)
    if spec.kind == "structured":
        parts = (f"{form.name or 'one'} with {len(form.shape)} axes" for form in spec.inputs)
        return f"the inputs {', '.join(sorted(parts))}{units} with {targets}"
    return f"{spec.kind} inputs of shape {list(spec.input_shape)}{units} with {targets}"
