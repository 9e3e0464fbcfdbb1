"""Data from the user's own function."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedsim.core.errors import InputError, abridge, blame_input, suggest
from fedsim.core.options import FunctionOptions
from fedsim.core.randomness import Integers, seeded
from fedsim.data.labels import label_order, warn_of_equal_numbers
from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec, Scaling

logger = logging.getLogger(__name__)

_SPLIT_KEYS = {"train": ("train",), "test": ("test",), "validation": ("validation", "val", "valid")}
_FORMS = (
    "Return (inputs, targets) or a torch Dataset of such pairs; two of those, for training and "
    'testing; or a dict with "train" and "test".'
)


class DataFunction(DataSource, FunctionOptions):
    """Your function, which takes any further keys of the section as its arguments.

    It returns `(inputs, targets)` or a torch `Dataset`; a pair of those, for training and
    testing; or a dict with "train", optionally "test" and "validation", and a column that names
    each training sample's client. A `Dataset` is read once, so a random transform is drawn once.
    """

    standardize: bool = False
    """Scale inputs and regression targets to zero mean and unit variance."""
    task: Literal["classification", "regression"] | None = None
    """Left out: classification if the targets are integers."""

    def load(self, wanted: Wanted) -> RawData:
        with seeded(wanted.seed, "data function"):
            result = self.call("data")
            with blame_input("data.name: reading the function's result failed", _FORMS):
                splits = {name: _read(part) for name, part in _parts(result).items()}
        first = splits["train"]
        if isinstance(result, Mapping) and wanted.spec is None:
            _warn_of_unused_keys(result, wanted.column, len(first))
        regression = self.task == "regression" or (
            self.task is None and first.targets.is_floating_point()
        )
        splits = {n: Samples(s.inputs, _targets(s.targets, regression)) for n, s in splits.items()}
        train = splits["train"]
        for name, split in splits.items():
            _require_alike(name, split, train)
        outputs = train.targets.shape[1] if regression else _count_classes(list(splits.values()))
        names = tuple(map(str, range(outputs)))
        spec = DataSpec(
            kind=_kind(first.inputs),
            pixel_range=_pixel_range(first.inputs),
            input_shape=tuple(first.inputs.shape[1:]),
            classes=() if regression else names,
            targets=names if regression else (),
            input_scaling=Scaling(divisor=255 if first.inputs.dtype == torch.uint8 else 1),
        )
        groups = _groups(result, wanted.column, len(train))
        return RawData(spec, train, splits.get("test"), groups, validation=splits.get("validation"))


def _require_alike(name: str, split: Samples, train: Samples) -> None:
    for what, own, wanted in zip(("inputs", "targets"), split.tensors, train.tensors, strict=True):
        if own.shape[1:] != wanted.shape[1:]:
            raise InputError(
                f"data.name: {name} {what} differ in shape from training {what}: "
                f"{list(own.shape[1:])} and {list(wanted.shape[1:])}. Match them."
            )
    if (split.inputs.dtype == torch.uint8) != (train.inputs.dtype == torch.uint8):
        raise InputError(
            f"data.name: {name} inputs are {split.inputs.dtype} and training inputs "
            f"{train.inputs.dtype}, and only uint8 is divided by 255. Give both one type."
        )


def _kind(inputs: Tensor) -> Literal["image", "tensor", "tokens"]:
    if not inputs.is_floating_point() and inputs.dtype != torch.uint8:
        return "tokens"
    return "image" if inputs.dim() == 4 and inputs.shape[1] in (1, 3) else "tensor"


def _pixel_range(inputs: Tensor) -> tuple[float, float]:
    if _kind(inputs) != "image" or inputs.dtype == torch.uint8:
        return 0.0, 1.0
    return min(0.0, float(inputs.min())), max(1.0, float(inputs.max()))


def _parts(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping) and result.get("train") is not None:
        return {split: result[key] for split, key in _split_keys(result).items()}
    return dict(zip(("train", "test"), _train_and_test(result), strict=False))


def _split_keys(result: Mapping[Any, Any]) -> dict[str, str]:
    """The key under which the function returned each split."""
    given = {s: [k for k in keys if result.get(k) is not None] for s, keys in _SPLIT_KEYS.items()}
    return {split: keys[0] for split, keys in given.items() if keys}


def _warn_of_unused_keys(result: Mapping[Any, Any], column: str | None, samples: int) -> None:
    used = {column, *_split_keys(result).values()}
    unused = [key for key, value in result.items() if key not in used and value is not None]
    if not unused:
        return
    remedy = 'The keys that are used are "train", "test", "validation" and partition.column.'
    for key in unused[::-1] if column is None else ():
        with suppress(TypeError):
            if len(result[key]) == samples:
                remedy = (
                    f'To make "{key}" decide the clients, set partition.kind = "column" and '
                    f'partition.column = "{key}".'
                )
    logger.warning("data.name: not using the data's %s. %s", abridge(map(repr, unused)), remedy)


def _train_and_test(result: Any) -> list[Any]:
    if isinstance(result, Dataset):
        return [result]
    if isinstance(result, tuple | list) and len(result) == 4:
        return [result[:2], result[2:]]
    if isinstance(result, tuple | list) and len(result) == 2:
        nested = isinstance(result[0], Dataset | tuple) or (
            isinstance(result[0], list) and len(result[0]) == 2 and hasattr(result[0][0], "shape")
        )
        return [part for part in result if part is not None] if nested else [result]
    raise InputError(f"data.name: the function returned a {type(result).__name__}. {_FORMS}")


def _read(part: Any) -> Samples:
    if type(part) is TensorDataset:
        part = part.tensors
    elif isinstance(part, Dataset):
        part = [torch.cat(batches) for batches in zip(*DataLoader(part, 512), strict=True)]
    inputs, targets = (_tensor(values) for values in part)
    if len(inputs) != len(targets) or not len(inputs):
        raise InputError(
            f"data.name: the function returned {len(inputs):,} inputs and {len(targets):,} "
            f"targets. They must be as many, and not none. {_FORMS}"
        )
    for name, values in (("input", inputs), ("target", targets)):
        if values.is_floating_point() and not values.sum(dtype=torch.float64).isfinite():
            row = int((~values.isfinite()).reshape(len(values), -1).any(dim=1).nonzero()[0])
            raise InputError(
                f"data.name: {name} {row} is not finite. Correct or remove the sample."
            )
    inputs = inputs.float() if inputs.dtype == torch.bool else inputs
    return Samples(inputs[:, None] if inputs.dim() == 1 else inputs, targets)


def _tensor(values: Any) -> Tensor:
    tensor = values.detach().cpu() if isinstance(values, Tensor) else torch.tensor(np.array(values))
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _targets(targets: Tensor, regression: bool) -> Tensor:
    columns = targets.reshape(len(targets), -1)
    if regression:
        return columns if columns.is_floating_point() else columns.double()
    labels = columns[:, 0].long()
    if columns.shape[1] > 1 or (labels < 0).any() or (labels != columns[:, 0]).any():
        raise InputError(
            "data.name: a class label must be one whole number from 0 up. Renumber the classes, "
            'or set data.task = "regression".'
        )
    return labels


def _count_classes(splits: list[Samples]) -> int:
    return max(2, *(int(split.targets.max()) + 1 for split in splits))


def _groups(result: Any, column: str | None, samples: int) -> Integers | None:
    if column is None or not isinstance(result, Mapping):
        return None
    if column not in result:
        hint = suggest(column, map(str, result))
        raise InputError(f"partition.column: the data function returns no '{column}'. {hint}")
    given = result[column]
    # Use objects, since NumPy would round long numbers of mixed signs to floats.
    values = np.asarray(given, object if isinstance(given, list | tuple) else None).ravel().tolist()
    values = [value.item() if isinstance(value, Tensor) else value for value in values]
    if len(values) != samples:
        raise InputError(
            f"partition.column: '{column}' has {len(values):,} values for {samples:,} training "
            "samples. Give one for each."
        )
    names = list(map({value: str(value) for value in values}.__getitem__, values))
    clients = sorted(set(names), key=label_order)
    warn_of_equal_numbers(clients, "partition.column")
    numbers = {name: number for number, name in enumerate(clients)}
    return np.array([numbers[name] for name in names], np.int64)
