"""Checking and converting data to a specification that was fitted earlier."""

from dataclasses import replace

import numpy as np
import torch

from fedsim.core.errors import InputError
from fedsim.data.class_order import renumbering
from fedsim.data.samples import SampleStore
from fedsim.data.source import RawData
from fedsim.data.spec import DataSpec


def conform_to_spec(raw: RawData, spec: DataSpec) -> RawData:
    """The same samples under `spec`, with its numbers for their classes."""
    if describe(raw.spec) != describe(spec):
        raise InputError(
            f"data: there are {describe(raw.spec)}, and the run takes {describe(spec)}. Convert "
            "the data."
        )
    if raw.spec.classes == spec.classes or not spec.classes or spec.positions:
        return replace(raw, spec=spec)
    stores = [store for store in (raw.train, raw.test, raw.validation) if store is not None]
    stores += raw.further.values()
    present = torch.cat([store.labels.unique() for store in stores]).numpy()
    numbers = torch.from_numpy(renumbering(raw.spec.classes, spec.classes, np.unique(present)))

    def renumbered(samples: SampleStore) -> SampleStore:
        return samples.relabelled(lambda labels: numbers[labels])

    test, validation = (held and renumbered(held) for held in (raw.test, raw.validation))
    further = {name: renumbered(store) for name, store in raw.further.items()}
    return replace(
        raw,
        spec=spec,
        train=renumbered(raw.train),
        test=test,
        validation=validation,
        further=further,
    )


def describe(spec: DataSpec) -> str:
    units = " in bytes" if spec.input_scaling.divisor == 255 else ""
    targets = "classes" if spec.classes else f"{spec.outputs} targets"
    targets = "its own tokens as targets" if spec.next_token else targets
    targets += " for each position" * bool(spec.positions and spec.target_shape)
    if spec.kind == "structured":
        parts = (f"{form.name or 'one'} with {len(form.shape)} axes" for form in spec.inputs)
        return f"the inputs {', '.join(sorted(parts))}{units} with {targets}"
    return f"{spec.kind} inputs of shape {list(spec.input_shape)}{units} with {targets}"
