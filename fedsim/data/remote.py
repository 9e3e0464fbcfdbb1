"""Dummy samples for data that is on other machines."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.data.dataset import Dataset
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.store import LazySamples
from fedsim.data.samples import Samples, SampleStore
from fedsim.data.spec import DataSpec, InputForm

_DUMMIES = 8


def made_up_samples(spec: DataSpec) -> SampleStore:
    """A few unscaled samples of the right form, to try a model on."""
    generator = torch.Generator().manual_seed(0)
    shape = (_DUMMIES, *(spec.target_shape if spec.positions else ()))
    if spec.classes or spec.next_token:
        targets = torch.arange(math.prod(shape)).view(shape) % 2
    else:
        zeros = torch.zeros(shape) if spec.positions else torch.zeros(_DUMMIES, spec.outputs)
        targets = spec.target_scaling.undo(zeros)
    if spec.kind != "structured":
        uniform = torch.rand(_DUMMIES, *spec.input_shape, generator=generator)
        inputs = (2 * uniform).long() if spec.kind == "tokens" else spec.input_scaling.undo(uniform)
        return Samples(inputs, targets)
    if not spec.inputs:
        raise InputError(
            "data.name: without the data at hand, the model is checked on made-up batches, so "
            "every input must be a tensor with a row for each sample. Change the batches to that, "
            'or use runtime.kind = "local" or "ray".'
        )

    def made_up(form: InputForm) -> Tensor:
        dtype, values = getattr(torch, form.dtype), torch.rand(form.shape, generator=generator)
        return (values if dtype.is_floating_point else values.fill_(form.example)).to(dtype)

    def sample() -> object:
        named = {form.name: made_up(form) for form in spec.inputs}
        return tuple(map(made_up, spec.inputs)) if None in named else named

    reader = Reader([(sample(), target) for target in targets], Collation())
    return LazySamples(reader, np.arange(_DUMMIES), torch.zeros(_DUMMIES, dtype=torch.int64), 1, 0)


@dataclass(frozen=True)
class Remote:
    """All that a server knows of its devices' data."""

    spec: DataSpec
    held_out: dict[str, SampleStore]
    """The server's own samples, unscaled."""
    sizes: Integers

    def stand_in(self) -> tuple[Dataset, Integers, int]:
        """Dummy data for every device, each sample's owner, and the number of devices."""
        rows = np.arange(_DUMMIES * len(self.sizes))
        train = made_up_samples(self.spec)[rows % _DUMMIES]
        return (Dataset(self.spec, train, self.held_out, None), rows // _DUMMIES, len(self.sizes))
