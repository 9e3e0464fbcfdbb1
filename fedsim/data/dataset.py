"""From raw data to training, validation and test samples, with a frozen specification."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.data.conforming import conformed
from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec, Scaling
from fedsim.errors import InputError
from fedsim.randomness import Integers, choose
from fedsim.tasks import Task

_BLOCK_VALUES = 2**19


@dataclass(frozen=True)
class Dataset:
    """Unscaled samples; `spec.prepare` scales them once the model's precision is known."""

    spec: DataSpec
    train: Samples
    held_out: dict[str, Samples]
    """`test` and `validation`, where they exist."""
    groups: Integers | None
    task: Task | None = None

    def checksum(self, owners: Integers) -> str:
        """Changes if the samples, or the clients who own them, do."""
        return checksum(
            self.train, *self.held_out.values(), start=zlib.crc32(owners.astype("<i8").data)
        )


def checksum(*splits: Samples, start: int = 0) -> str:
    for samples in splits:
        for tensor in samples.tensors:
            start = zlib.crc32(tensor.contiguous().numpy().data, start)
    return f"{start:08x}"


def load_dataset(source: DataSource, wanted: Wanted) -> Dataset:
    raw, seed = source.load(wanted), wanted.seed
    if wanted.spec is not None:
        raw = conformed(raw, wanted.spec)
    rows = np.arange(len(raw.train))
    held_out = {} if raw.test is None else {"test": raw.test}
    if raw.test is None and source.test_fraction:
        rows, held_out["test"] = _hold_out(raw, rows, source.test_fraction, seed, "test")
    if source.train_size is not None:
        if source.train_size > len(rows):
            raise InputError(
                f"data.train_size: {source.train_size:,} is more than the {len(rows):,} training "
                "samples that there are. Lower it, or leave it out."
            )
        rows = rows[: source.train_size]
    if source.validation_fraction:
        fraction = source.validation_fraction
        rows, held_out["validation"] = _hold_out(raw, rows, fraction, seed, "validation")
    train = raw.train if len(rows) == len(raw.train) else raw.train[rows]
    groups = None if raw.groups is None else raw.groups[rows]
    spec = raw.spec
    if (texts := raw.texts) is not None:
        spec = spec.model_copy(update={"vocabulary": spec.vocabulary or texts.vocabulary(train)})
        train = texts.encode(train, spec)
        held_out = {split: texts.encode(samples, spec) for split, samples in held_out.items()}
    spec = wanted.spec or _fit(spec, train, source.standardize)
    return Dataset(spec, train, held_out, groups, raw.task)


def _hold_out(
    raw: RawData, rows: Integers, fraction: float, seed: int, purpose: str
) -> tuple[Integers, Samples]:
    count = max(1, round(fraction * len(rows)))
    if count >= len(rows):
        raise InputError(
            f"data.{purpose}_fraction: holding out {fraction} of {len(rows)} samples leaves none "
            "to train on. Lower it; 0 is allowed."
        )
    chosen = choose(count, len(rows), seed, f"hold out {purpose}")
    return np.delete(rows, chosen), raw.train[rows[chosen]]


def _fit(spec: DataSpec, train: Samples, standardize: bool) -> DataSpec:
    """Add to `spec` the statistics that it takes from the training samples."""
    inputs = train.inputs
    if spec.kind == "table":
        fill = np.nan_to_num(np.ma.masked_invalid(inputs.numpy()).mean(axis=0).filled(0))
        spec = spec.model_copy(update={"fill": tuple(fill.tolist())})
        inputs = torch.where(inputs.isnan(), torch.from_numpy(fill), inputs)
    if not standardize or spec.kind == "objective":
        return spec
    if inputs.is_floating_point() or inputs.dtype == torch.uint8:
        # Indicators stay 0 and 1: scaling would blow up a rare category.
        indicators = sum(map(len, spec.categories.values()))
        scaling = _standardizer(inputs, spec.input_scaling.divisor, indicators)
        spec = spec.model_copy(update={"input_scaling": scaling})
    if spec.targets and not spec.classes:
        spec = spec.model_copy(update={"target_scaling": _standardizer(train.targets, 1.0, 0)})
    return spec


def _standardizer(values: Tensor, divisor: float, unscaled_tail: int) -> Scaling:
    """Statistics for each feature of a matrix or channel of images, and otherwise overall."""
    channels = values.shape[1] if values.dim() in (2, 4) else 1
    array = values.numpy().reshape(len(values), channels, -1)
    shift = array[0, :, :1].astype(np.float64)  # keeps a large mean from swamping the variance
    total, squares = np.zeros(channels), np.zeros(channels)
    step = max(1, _BLOCK_VALUES // array[0].size)
    for start in range(0, len(array), step):
        block = array[start : start + step] - shift
        total += block.sum(axis=(0, 2))
        squares += np.einsum("ncv,ncv->c", block, block)
    count = array.size / channels
    mean = (shift[:, 0] + total / count) / divisor
    std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)) / divisor
    std[std <= 1e-12 * np.abs(mean)] = 1
    mean[channels - unscaled_tail :], std[channels - unscaled_tail :] = 0, 1
    return Scaling(divisor=divisor, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
