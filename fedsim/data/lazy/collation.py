"""From a `Dataset`'s samples to a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.data.samples import IGNORE_INDEX, Collated

TARGET_KEYS = ("labels", "label", "target")
_FORMS = "(input, target); ((input, ...), target); or a dict of inputs and a target"

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Collation:
    target: str | None = None
    """The target's key in a dict. Without one, the first of `TARGET_KEYS` that is there."""
    client_column: str | None = None
    """A key of a dict that is no input."""
    collate: Collate | None = None
    """The user's own, in place of stacking and padding."""
    ignore_index: int = IGNORE_INDEX
    """What targets are padded with."""
    padding: Mapping[str, int] = field(default_factory=dict)
    """What the inputs of these names are padded with, in place of zeros. An input that has no
    name counts as "input_ids"."""

    def __call__(self, samples: list[Any]) -> Collated:
        return self.join(samples)[0]

    def join(self, samples: list[Any]) -> tuple[Collated, set[str]]:
        """The batch, and which of its "inputs" and "targets" had to be padded."""
        if self.collate is not None:
            with blame_input("data.collate: the function failed", f"Let it return {_FORMS}."):
                inputs, targets = self._parts(self.collate(samples))
                if isinstance(inputs, list) and _has_several_inputs(samples[0]):
                    inputs = tuple(inputs)  # PyTorch's own collation makes lists of tuples
                return Collated(_unwrapped(inputs), as_tensor(targets)), set()
        all_inputs, all_targets = zip(*map(self._parts, samples), strict=True)
        padded: set[str] = set()

        def stacked(values: Sequence[Any], part: str, fill: int) -> Any:
            first = values[0]
            if isinstance(first, Mapping):
                return {
                    key: stacked([value[key] for value in values], part, self.padding.get(key, 0))
                    for key in first
                }
            if _is_several(first):
                return tuple(stacked(column, part, 0) for column in zip(*values, strict=True))
            if isinstance(first, str):
                return list(values)
            tensors = [_computable(as_tensor(value)) for value in values]
            if len({tensor.shape for tensor in tensors}) == 1:
                return torch.stack(tensors)
            padded.add(part)
            return _padded(tensors, fill)

        remedy = f"Give them all one form: {_FORMS}. Or join them yourself, with data.collate."
        with blame_input("data.name: the samples cannot be joined into a batch", remedy):
            inputs = stacked(all_inputs, "inputs", self.padding.get("input_ids", 0))
            targets = stacked(all_targets, "targets", self.ignore_index)
        if not isinstance(targets, Tensor):
            raise InputError(
                f"data.name: a target must be a number or a tensor, and one is "
                f"{all_targets[0]!r:.40}. Number the classes from 0."
            )
        return Collated(_unwrapped(inputs), targets), padded

    def names(self, samples: list[Any]) -> tuple[str | None, str | None]:
        """For dicts: the key of the input if there is but one, and that of the target."""
        whole = samples[0] if self.collate is None else self.collate(samples)
        inputs = self._parts(whole)[0]
        lone = next(iter(inputs)) if isinstance(inputs, dict) and len(inputs) == 1 else None
        return lone, self._target_key(whole) if isinstance(whole, Mapping) else None

    def _parts(self, whole: Any) -> tuple[Any, Any]:
        if isinstance(whole, Mapping):
            key = self._target_key(whole)
            others = (key, self.client_column)
            return {name: value for name, value in whole.items() if name not in others}, whole[key]
        if isinstance(whole, tuple | list) and len(whole) == 2:
            inputs, target = whole
            return dict(inputs) if isinstance(inputs, Mapping) else inputs, target
        size = f" of {len(whole)} parts" if isinstance(whole, tuple | list) else ""
        what = "data.collate: a batch" if self.collate else "data.name: a sample"
        raise InputError(f"{what} is a {type(whole).__name__}{size}. Make it {_FORMS}.")

    def _target_key(self, whole: Mapping[str, Any]) -> str:
        wanted = [self.target] if self.target else TARGET_KEYS
        if found := next((key for key in wanted if key in whole), None):
            return found
        raise InputError(
            f"data.target: a sample has the keys {abridge(map(repr, whole), 10)}, and no "
            f"{' or '.join(map(repr, wanted))}. Set data.target to the target's key."
        )


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Image):
        # A palette's indices are a mask's classes, and deep images keep their values.
        is_kept = value.mode in ("1", "L", "P", "RGB", "F") or value.mode.startswith("I")
        array = np.array(value if is_kept else value.convert("RGB"))
        pixels = torch.from_numpy(array.astype(np.int32) if value.mode.startswith("I") else array)
        return pixels.permute(2, 0, 1) if pixels.dim() == 3 else pixels[None]
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.array(value))
    tensor: Tensor = value.detach().cpu()
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def lone_input(inputs: Tensor) -> Tensor:
    """A batch as models take their only input: numbers, with at least one axis a sample."""
    inputs = inputs.float() if inputs.dtype == torch.bool else inputs
    return inputs[:, None] if inputs.dim() == 1 else inputs


def _computable(values: Tensor) -> Tensor:
    """Token ids are often stored in 16 unsigned bits, for which PyTorch has few operators."""
    return values.long() if values.dtype in (torch.uint16, torch.uint32) else values


def _unwrapped(inputs: Any) -> Any:
    if type(inputs) in (dict, tuple) and len(inputs) == 1:
        (inputs,) = inputs.values() if isinstance(inputs, dict) else inputs
    return lone_input(inputs) if isinstance(inputs, Tensor) else inputs


def _is_several(value: Any) -> bool:
    """A list of numbers is one tensor, and a tuple or list with tensors in it is several."""
    if isinstance(value, tuple):
        return not all(isinstance(part, int | float) for part in value)
    return isinstance(value, list) and any(isinstance(p, Tensor | np.ndarray) for p in value)


def _has_several_inputs(sample: Any) -> bool:
    return isinstance(sample, tuple | list) and _is_several(sample[0])


def _padded(tensors: list[Tensor], fill: int) -> Tensor:
    """Each axis is filled at its end, up to the longest in the batch."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    dtype = max(tensors, key=Tensor.numel).dtype  # an empty list has no type of its own
    is_too_narrow = fill < 0 and dtype in (torch.uint8, torch.bool)
    batch = torch.full((len(tensors), *shape), fill, dtype=torch.int64 if is_too_narrow else dtype)
    for row, tensor in zip(batch, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return batch
