"""From the arrays of some files to a data set."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt

from fedsim.core.errors import InputError
from fedsim.data.arrays.layout import Array, ArrayLayout, ends_in_channels
from fedsim.data.inference import raw_data
from fedsim.data.labels import number_classes
from fedsim.data.lazy.survey import Survey
from fedsim.data.samples import IGNORE_INDEX, Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import TaskName

_NUMBERS, _TEXT = "biuf", "US"


@dataclass(frozen=True)
class Part:
    """The samples of one split that one file, or one user in it, holds."""

    place: str
    split: str
    inputs: Array
    targets: Array
    clients: list[Any] | None
    """Each sample's, if that is known."""


class ArraySource(DataSource):
    path: Path
    """A file, or a folder of files. A name such as train/ or site_test says whose split one is."""
    task: TaskName | None = None
    """Left out: classification if the targets are integers, text or one-hot rows."""
    shape: tuple[PositiveInt, ...] | None = None
    """The shape of a sample that is stored flat or without its one channel, as [1, 28, 28]."""
    channels: Literal["first", "last"] | None = None
    """Where the images' channels are stored. The model gets them first. Left out: last, if only
    the last of three axes is 1, 3 or 4 long."""
    token_ids: bool = False
    """Whether the inputs are ids for an embedding, and so stay integers."""

    def of_parts(self, parts: list[Part], wanted: Wanted, name: str | None = None) -> RawData:
        """`parts` come from `by_split`. `name` is the one that the user gave for the inputs."""
        for part in parts:
            _require_like(parts[0], part)
        layout = self._layout(parts[0], name)
        inputs = self._inputs(parts, layout)
        targets, classes = self._targets(parts)
        sizes = dict.fromkeys((part.split for part in parts), 0)
        for part in parts:
            sizes[part.split] += len(part.inputs)
        pairs = zip(*(v.split(list(sizes.values())) for v in (inputs, targets)), strict=True)
        surveys = {
            split: Survey.of_tensors(Samples(*pair), IGNORE_INDEX)
            for split, pair in zip(sizes, pairs, strict=True)
        }
        raw = raw_data(surveys, self.task)
        known = {"array_layout": layout, "classes": classes or raw.spec.classes}
        return with_clients(replace(raw, spec=raw.spec.model_copy(update=known)), parts, wanted)

    def _layout(self, first: Part, name: str | None) -> ArrayLayout:
        stored = first.inputs.shape[1:]
        is_grey = len(stored) == 2 and first.inputs.dtype == np.uint8 and not self.token_ids
        shape = self.shape or ((1, *stored) if is_grey else stored) or (1,)
        if self.channels is not None and len(shape) != 3:
            raise InputError(
                f"data.channels: a sample has the shape {list(shape)}, and an image has three "
                "axes. Give them in data.shape."
            )
        is_last = self.channels == "last" if self.channels else ends_in_channels(shape)
        layout = ArrayLayout(name=name, shape=shape, channels_last=is_last)
        if not layout.fits(first.inputs):
            raise InputError(
                f"data.shape: a sample of {first.place} has the shape {list(stored)}, which is "
                f"neither {list(shape)} flattened nor that without its axes of length 1. Correct "
                "or remove the key."
            )
        return layout

    def _inputs(self, parts: list[Part], layout: ArrayLayout) -> torch.Tensor:
        values = layout.arranged(np.concatenate([part.inputs for part in parts]))
        dtype = self._input_type(values, parts[0].place)
        return torch.from_numpy(np.ascontiguousarray(values, dtype))

    def _input_type(self, values: Array, place: str) -> type[np.generic]:
        if values.dtype == np.uint8 and not self.token_ids:
            return np.uint8
        if not self.token_ids:
            return np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
        if values.min() < 0 or (values != values.astype(np.int64)).any():
            raise InputError(
                f"data.token_ids: the inputs of {place} are not all whole numbers from 0 up. "
                "Remove the key."
            )
        return np.int64

    def _targets(self, parts: list[Part]) -> tuple[torch.Tensor, tuple[str, ...]]:
        """With the classes' names, unless those are the labels themselves."""
        values = np.concatenate([part.targets.reshape(_target_shape(part)) for part in parts])
        classes: tuple[str, ...] = ()
        if values.dtype.kind in _TEXT:
            if values.ndim > 1 or self.task == "regression":
                raise InputError(
                    f"data.target: the targets of {parts[0].place} are text, which can only be one "
                    "class a sample. Save them as numbers."
                )
            names = [
                v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist()
            ]
            values, classes = number_classes([name.strip() for name in names], "data.target")
        elif self.task != "regression" and _is_one_hot(values):
            values, classes = values.argmax(axis=1), tuple(map(str, range(values.shape[1])))
        dtype = np.float64 if values.dtype.kind == "f" else np.int64
        return torch.from_numpy(np.ascontiguousarray(values, dtype)), classes


def by_split(parts: list[Part], path: Path) -> list[Part]:
    """Those that have samples: first for training, then for testing, then for validation."""
    for part in parts:
        if not (part.inputs.ndim and part.targets.ndim) or len(part.inputs) != len(part.targets):
            raise InputError(
                f"data.path: {part.place} has inputs of shape {list(part.inputs.shape)} and "
                f"targets of shape {list(part.targets.shape)}. Give both a row for each sample."
            )
    filled = [part for part in parts if part.inputs.size and part.targets.size]
    if not any(part.split == "train" for part in filled):
        raise InputError(
            f"data.path: {path} holds no training samples. Name the folder that holds both the "
            "training and the test files."
        )
    return sorted(filled, key=lambda part: ("train", "test", "validation").index(part.split))


def with_clients(raw: RawData, parts: list[Part], wanted: Wanted) -> RawData:
    if wanted.column is None or wanted.is_one_site:
        return raw
    names: dict[str, list[Any]] = {part.split: [] for part in parts}
    for part in parts:
        if part.clients is None and part.split == "train":
            raise InputError(
                f"partition.column: {part.place} does not say which '{wanted.column}' each sample "
                'belongs to. Add such an array, save a file for each client, or use "iid".'
            )
        names[part.split] += part.clients or [None] * len(part.inputs)
    return raw.with_clients(names)


def _require_like(first: Part, part: Part) -> None:
    for name, values, kinds in (
        ("inputs", part.inputs, _NUMBERS),
        ("targets", part.targets, _NUMBERS + _TEXT),
    ):
        if values.dtype.kind not in kinds:
            found = "text" if values.dtype.kind in _TEXT + "O" else f"the type {values.dtype}"
            raise InputError(
                f"data.path: the {name} of {part.place} hold {found}. Save them as real numbers."
            )
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            raise InputError(
                f"data.path: row {np.argwhere(~is_finite)[0, 0]} of the {name} of {part.place} is "
                "not finite. Fill it in, or remove the sample."
            )
    if _form(part) != _form(first):
        raise InputError(
            f"data.path: {part.place} has {_form(part)}, and {first.place} has {_form(first)}. "
            "Save them alike."
        )


def _form(part: Part) -> str:
    """Bytes differ from other numbers, since they are divided by 255."""
    inputs = "bytes" if part.inputs.dtype == np.uint8 else "numbers"
    targets = "text" if part.targets.dtype.kind in _TEXT else "numbers"
    return (
        f"inputs that are {inputs} of shape {list(part.inputs.shape[1:])} with targets that are "
        f"{targets} of shape {list(_target_shape(part)[1:])}"
    )


def _target_shape(part: Part) -> tuple[int, ...]:
    """A column of targets is the same as a row of them."""
    shape = part.targets.shape
    return shape[:1] if math.prod(shape[1:]) == 1 else shape


def _is_one_hot(values: Array) -> bool:
    if values.ndim != 2:
        return False
    return bool(np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all())
