"""Checking and converting a device's data to the federation's specification."""

import torch

from fedsim.core.errors import InputError, abridge
from fedsim.data.labels import find_labels
from fedsim.data.samples import Samples
from fedsim.data.source import RawData
from fedsim.data.spec import DataSpec


def conform_to_spec(raw: RawData, spec: DataSpec) -> RawData:
    """The same samples under `spec`, with its numbers for their classes."""
    if _describe(raw.spec) != _describe(spec):
        raise InputError(
            f"data: this device has {_describe(raw.spec)}, and the federation takes "
            f"{_describe(spec)}. Convert the data."
        )
    numbers = torch.from_numpy(find_labels(raw.spec.classes, spec.classes, "data"))

    def renumbered(samples: Samples) -> Samples:
        if not spec.classes:
            return samples
        targets = numbers[samples.targets]
        if unknown := [raw.spec.classes[k] for k in samples.targets[targets < 0].unique().tolist()]:
            raise InputError(
                f"data: the federation has no class {abridge(map(repr, unknown))}, only "
                f"{abridge(spec.classes, 20)}. Rename or remove those samples."
            )
        return Samples(samples.inputs, targets)

    test, validation = (held and renumbered(held) for held in (raw.test, raw.validation))
    return RawData(spec, renumbered(raw.train), test, texts=raw.texts, validation=validation)


def _describe(spec: DataSpec) -> str:
    units = " in bytes" if spec.input_scaling.divisor == 255 else ""
    targets = "classes" if spec.classes else f"{spec.outputs} targets"
    return f"{spec.kind} inputs of shape {list(spec.input_shape)}{units} with {targets}"
