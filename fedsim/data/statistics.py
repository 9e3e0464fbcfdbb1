"""The means and deviations that a specification takes from the training samples."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.data.samples import Samples, SampleStore
from fedsim.data.spec import DataSpec, Scaling

_BLOCK_VALUES = 2**19
_SAMPLED_BYTES = 128 * 2**20

Floats = NDArray[np.float64]


def can_be_standardized(spec: DataSpec, train: SampleStore) -> bool:
    if spec.kind == "structured":
        return False
    has_numbers = _has_scale(train[:1].whole().inputs) and not 0 < spec.indicators == len(
        spec.features
    )
    return spec.kind != "objective" and (has_numbers or _is_regression(spec))


def with_statistics(spec: DataSpec, store: SampleStore, standardize: bool) -> DataSpec:
    if spec.kind == "structured":
        return _with_binary_targets(spec, store.labels)
    if not isinstance(store, Samples) and not (standardize or _is_regression(spec)):
        return spec
    train = store if isinstance(store, Samples) else spread(store)
    inputs = train.inputs
    if spec.kind == "table":
        spec = spec.model_copy(update={"fill": tuple(_feature_means(spec, inputs).tolist())})
    spec = _with_binary_targets(spec, train.targets)
    if not standardize or spec.kind == "objective":
        return spec
    if spec.kind == "table":
        spec = spec.model_copy(update={"input_scaling": _table_standardizer(spec, inputs)})
    elif _has_scale(inputs):
        scaling = _standardizer(inputs, spec.input_scaling.divisor)
        spec = spec.model_copy(update={"input_scaling": scaling})
    if _is_regression(spec):
        spec = spec.model_copy(update={"target_scaling": _standardizer(train.targets)})
    return spec


def spread(store: SampleStore) -> Samples:
    """Evenly spaced samples of data that may not fit in memory."""
    count = min(len(store), max(2, _SAMPLED_BYTES // store.sample_bytes))
    return store[np.arange(count) * len(store) // count].in_memory()


def _with_binary_targets(spec: DataSpec, targets: Tensor) -> DataSpec:
    is_binary = _is_regression(spec) and ((targets == 0) | (targets == 1)).all()
    return spec.model_copy(update={"binary_targets": True}) if is_binary else spec


def _has_scale(inputs: Tensor) -> bool:
    return inputs.is_floating_point() or inputs.dtype == torch.uint8


def _is_regression(spec: DataSpec) -> bool:
    return bool(spec.targets) and not spec.classes and not spec.positions


def _feature_means(spec: DataSpec, inputs: Tensor) -> Floats:
    """Each feature's mean over the cells that are not empty."""
    array, numeric = inputs.numpy(), len(spec.numeric_columns)
    sums, counts = array.sum(axis=0), np.full(array.shape[1], len(array))
    if np.isnan(sums).any():
        is_filled = ~np.isnan(array)
        sums, counts = np.where(is_filled, array, 0).sum(axis=0), is_filled.sum(axis=0)
    sizes = [len(levels) for levels in spec.categories.values() if levels]
    shares = [
        np.bincount(codes.astype(np.int64), minlength=size + 1)[1:] / len(array)
        for codes, size in zip(array.T[numeric:], sizes, strict=True)
    ]
    means: Floats = np.concatenate([(sums / np.maximum(counts, 1))[:numeric], *shares])
    return np.nan_to_num(means)


def _table_standardizer(spec: DataSpec, inputs: Tensor) -> Scaling:
    """Indicators stay 0 and 1: scaling would blow up a rare category."""
    numeric = len(spec.numeric_columns)
    fill = np.array(spec.fill[: inputs.shape[1]])[:, None]
    found = _standardizer(inputs, fill=fill)
    return Scaling(
        mean=found.mean[:numeric] + (0.0,) * spec.indicators,
        std=found.std[:numeric] + (1.0,) * spec.indicators,
    )


def _standardizer(values: Tensor, divisor: float = 1.0, fill: Floats | None = None) -> Scaling:
    """Statistics for each feature of a matrix or channel of images, and otherwise overall."""

    def filled(block: Floats) -> Floats:
        if fill is None or not (is_empty := np.isnan(block)).any():
            return block
        return np.where(is_empty, fill, block)

    channels = values.shape[1] if values.dim() in (2, 4) else 1
    array = values.numpy().reshape(len(values), channels, -1)
    # The shift keeps a large mean from swamping the variance.
    shift = filled(array[0, :, :1]).astype(np.float64)
    total, squares = np.zeros(channels), np.zeros(channels)
    rows = max(1, _BLOCK_VALUES // array[0].size)
    for start in range(0, len(array), rows):
        block = filled(array[start : start + rows]) - shift
        total += block.sum(axis=(0, 2))
        squares += np.einsum("ncv,ncv->c", block, block)
    count = array.size / channels
    mean = (shift[:, 0] + total / count) / divisor
    std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)) / divisor
    std[std <= 1e-12 * np.abs(mean)] = 1
    return Scaling(divisor=divisor, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
