"""Partitions by feature skew: the clients' labels are alike, and their inputs are not.

Client c lies in the domain c mod `domains`, and domain k changes inputs by k steps.
"""

from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.named_sets import SERVER
from fedsim.core.randomness import Integers, hashed, uniform
from fedsim.data.dataset import Dataset, with_test_sets
from fedsim.data.partitions import Iid
from fedsim.data.samples import ClientData, SampleStore
from fedsim.data.spec import DataSpec

_LEAST_UNIFORM = 2.0**-54


class FeatureSkew(Iid):
    domains: int = Field(4, ge=2)
    """How many. Client c is in domain c mod this, and each has a test set: `domain0` and so on."""

    def shifted(self, data: Dataset, owners: Integers, seed: int) -> Dataset:
        """The server's samples are dealt to the domains in turn, to be like all the clients'."""
        self._require_suitable(data.spec)
        if self.domains > self.clients:
            raise InputError(
                f"partition.domains: {self.clients:,} clients cannot fill {self.domains:,} "
                "domains. Lower it, or raise partition.clients."
            )

        def moved(samples: SampleStore, owners: Integers, purpose: str) -> SampleStore:
            domains, own_seed = owners % self.domains, int(hashed(seed, purpose)[0])
            return samples.with_inputs(
                lambda inputs, rows: self._changed(inputs, domains[rows], rows, data.spec, own_seed)
            )

        mixed = {
            split: moved(held, np.arange(len(held)), split)
            for split, held in data.held_out.items()
            if split in ("test", "validation", SERVER)
        }
        by_client = {
            split: replace(part, samples=moved(part.samples, _owners(part), f"clients' {split}"))
            for split, part in data.by_client.items()
        }
        test = data.held_out.get("test")
        sets = (
            {}
            if test is None
            else {
                f"domain{k}": moved(test, np.full(len(test), k), "test")
                for k in range(self.domains)
            }
        )
        held_out = with_test_sets(data.held_out | mixed, sets, "partition.kind")
        train = moved(data.train, owners, "train")
        return replace(data, train=train, held_out=held_out, by_client=by_client)

    @abstractmethod
    def _require_suitable(self, spec: DataSpec) -> None: ...

    @abstractmethod
    def _changed(
        self, inputs: Tensor, domains: Integers, rows: Integers, spec: DataSpec, seed: int
    ) -> Tensor:
        """Unscaled inputs, each in its domain. What is random follows from the seed and the row."""


class Rotation(FeatureSkew):
    """Feature skew: equal random shares, whose images are turned by each domain's own angle."""

    degrees: float = 90.0
    """Domain k's images are turned anticlockwise by k times this."""

    def _require_suitable(self, spec: DataSpec) -> None:
        if spec.kind != "image" or spec.positions:
            raise InputError(
                'partition.kind: "rotation" takes images with one target each. For other numbers '
                'use "noise".'
            )

    def _changed(
        self, inputs: Tensor, domains: Integers, rows: Integers, spec: DataSpec, seed: int
    ) -> Tensor:
        from scipy.ndimage import rotate

        images = inputs.to(torch.promote_types(inputs.dtype, torch.float32), copy=True).numpy()
        black = spec.pixel_range[0] * spec.input_scaling.divisor
        options = {"axes": (2, 3), "reshape": False, "order": 1, "mode": "grid-constant"}
        for domain in np.unique(domains[domains > 0]):
            own = domains == domain
            images[own] = rotate(images[own], domain * self.degrees, cval=black, **options)
        turned = torch.from_numpy(images)
        return (turned if inputs.is_floating_point() else turned.round()).to(inputs.dtype)


class Noise(FeatureSkew):
    """Feature skew: equal random shares, whose inputs have each domain's own level of noise."""

    deviation: PositiveFloat = 0.5
    """Domain k's Gaussian noise has k times this deviation, in the units that the model sees. It
    is drawn once, and leaves a table's categories alone."""

    def _require_suitable(self, spec: DataSpec) -> None:
        has_numbers = spec.numeric_columns if spec.kind == "table" else True
        if spec.kind not in ("image", "table", "tensor") or not has_numbers:
            raise InputError(
                'partition.kind: "noise" takes inputs that are one tensor of numbers. For other '
                'data, change the inputs in a data function, and use "column".'
            )

    def _changed(
        self, inputs: Tensor, domains: Integers, rows: Integers, spec: DataSpec, seed: int
    ) -> Tensor:
        draws = uniform(seed, "feature noise", rows[:, None], np.arange(inputs[0].numel()))
        noise = torch.special.ndtri(torch.from_numpy(draws.clip(min=_LEAST_UNIFORM))).view(
            inputs.shape
        )
        noise *= torch.from_numpy(domains * self.deviation).view(-1, *[1] * (inputs.dim() - 1))
        _, unit = spec.input_scaling.affine(inputs.dim())
        if spec.kind == "table":
            unit = unit[: inputs.shape[1]]
            noise[:, len(spec.numeric_columns) :] = 0
        noisy: Tensor = inputs + noise * unit * spec.input_scaling.divisor
        return noisy.to(torch.promote_types(inputs.dtype, torch.float32))


def _owners(part: ClientData) -> Integers:
    owners = np.empty(len(part.samples), np.int64)
    owners[part.indices] = np.repeat(part.clients, part.sizes)
    return owners
