"""`data.augment`: random changes to training batches, decided by the client and the step."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, PositiveInt, ValidationError
from torch import Tensor

from fedsim.core import user_code
from fedsim.core.accelerators import uploaded
from fedsim.core.errors import InputError, blame_input, suggest
from fedsim.core.extras import import_extra
from fedsim.core.options import Options
from fedsim.core.randomness import (
    GLOBAL_GENERATORS_LOCK,
    Integers,
    borrowed_global_generators,
    hashed,
    seed_global_generators,
    uniform,
)
from fedsim.data.samples import Collated, Seeds
from fedsim.data.spec import DataSpec

logger = logging.getLogger(__name__)

_TORCHVISION = "torchvision:"
# From the number of choices to one of them for each image.
_Draw = Callable[[int], Tensor]


class _Transform(Options):
    @abstractmethod
    def apply(self, images: Tensor, draw: _Draw, black: Tensor) -> Tensor:
        """`images` is `[n, channels, height, width]`, and `black` is `[channels, 1, 1]`."""


class Crop(_Transform):
    padding: PositiveInt | None = None
    """The black border from which the image is cropped. Left out: an eighth of its side."""

    def apply(self, images: Tensor, draw: _Draw, black: Tensor) -> Tensor:
        samples, channels, height, width = images.shape
        border = self.padding or max(1, min(height, width) // 8)
        padded = black.expand(samples, channels, height + 2 * border, width + 2 * border).clone()
        padded[..., border:-border, border:-border] = images
        crops = padded.unfold(2, height, 1).unfold(3, width, 1)
        rows = torch.arange(samples, device=images.device)
        return crops[rows, :, draw(2 * border + 1), draw(2 * border + 1)]


class Flip(_Transform):
    def apply(self, images: Tensor, draw: _Draw, black: Tensor) -> Tensor:
        return torch.where(draw(2).bool().view(-1, 1, 1, 1), images.flip(3), images)


class VerticalFlip(_Transform):
    def apply(self, images: Tensor, draw: _Draw, black: Tensor) -> Tensor:
        return torch.where(draw(2).bool().view(-1, 1, 1, 1), images.flip(2), images)


class Cutout(_Transform):
    """DeVries and Taylor, arXiv 1708.04552: a square around a random pixel is set to zero."""

    size: PositiveInt | None = None
    """Its side. Left out: half the image's."""

    def apply(self, images: Tensor, draw: _Draw, black: Tensor) -> Tensor:
        side = self.size or max(1, min(images.shape[2:]) // 2)

        def within(length: int) -> Tensor:
            offsets = torch.arange(length, device=images.device) - draw(length)[:, None] + side // 2
            return (offsets >= 0) & (offsets < side)

        rows, columns = map(within, images.shape[2:])
        return images.masked_fill(rows[:, None, :, None] & columns[:, None, None], 0)


_BUILT_IN: dict[str, type[_Transform]] = {
    "crop": Crop,
    "flip": Flip,
    "vertical-flip": VerticalFlip,
    "cutout": Cutout,
}
_Given = str | list[str | dict[str, Any]]


def _entries(given: _Given) -> list[tuple[str, dict[str, Any]]]:
    listed = [given] if isinstance(given, str) else given
    tables = [{"name": entry} if isinstance(entry, str) else entry for entry in listed]
    return [(str(t.get("name", "")), {k: v for k, v in t.items() if k != "name"}) for t in tables]


def _checked(given: _Given) -> _Given:
    for name, options in [] if user_code.is_reference(given) else _entries(given):
        if user_code.is_reference(name):
            raise ValueError(f'a function stands alone, and not in a list: augment = "{name}"')
        if name in _BUILT_IN:
            try:
                _BUILT_IN[name](**options)
            except ValidationError as error:
                takes = "".join(f"a whole {n} above 0" for n in _BUILT_IN[name].option_names())
                raise ValueError(f"'{name}' takes {takes or 'no options'}") from error
        elif not name.startswith(_TORCHVISION):
            known = [*_BUILT_IN, f"{_TORCHVISION}TRANSFORM"]
            raise ValueError(f"there is no transform '{name}'. {suggest(name, known)}")
    return given


Augment = Annotated[_Given, AfterValidator(_checked)]


@dataclass(frozen=True)
class _ForEachImage:
    """A torchvision transform, which takes pixels from 0 to 1 and draws once for a whole batch."""

    transform: Callable[[Tensor], Tensor]
    spec: DataSpec

    def __call__(self, images: Tensor) -> Tensor:
        pixels = self.spec.to_pixels(images).clamp(0, 1)
        return self.spec.from_pixels(torch.stack([self.transform(image) for image in pixels]))


@dataclass(frozen=True)
class Augmentation:
    steps: tuple[_Transform | Callable[[Any], Any], ...]
    spec: DataSpec

    @classmethod
    def of(cls, given: _Given | None, spec: DataSpec, example: Collated) -> "Augmentation | None":
        """It is tried on the `example`, which is as the model sees it."""
        if not given:
            return None
        steps: list[_Transform | Callable[[Any], Any]]
        if isinstance(given, str) and user_code.is_reference(given):
            steps = [_users(user_code.load(given, "data.augment"), spec)]
        else:
            _require_labelled_images(spec)
            steps = [_named(name, options, spec) for name, options in _entries(given)]
        made, remedy = cls(tuple(steps), spec), "Let it return inputs like those that it is given."
        with blame_input("data.augment: it failed", remedy):
            changed = Collated(made.of_batch(example.clone().inputs, np.uint64(0)), example.targets)
        before, after = (
            [f"{values.dtype} {list(values.shape)}" for values in batch.leaves()[:-1]]
            for batch in (example, changed)
        )
        if before != after and spec.kind != "structured":
            raise InputError(f"data.augment: it turns {before} into {after}. {remedy}")
        return made

    def of_batch(self, inputs: Any, seed: np.uint64) -> Any:
        """One client's. The inputs may be overwritten."""
        for place, step in enumerate(self.steps):
            seeds = hashed(place, "augment", seed)
            if isinstance(step, _Transform):
                inputs = self._built_in(step, inputs[None], seeds)[0]
            else:
                inputs = _seeded_call(step, inputs, int(seeds[0]))
        return inputs

    def of_stack(self, inputs: Tensor, seeds: Seeds, counts: Integers) -> None:
        """The same in place, for `[clients, width, ...]` of which `counts` are real."""
        for place, step in enumerate(self.steps):
            own = hashed(place, "augment", seeds)
            if isinstance(step, _Transform):
                inputs.copy_(self._built_in(step, inputs, own))
                continue
            for batch, real, seed in zip(inputs, counts.tolist(), own.tolist(), strict=True):
                batch[:real] = _seeded_call(step, batch[:real].clone(), seed)

    def _built_in(self, transform: _Transform, inputs: Tensor, seeds: Seeds) -> Tensor:
        places, draws = np.arange(inputs.shape[1]), count()

        def draw(choices: int) -> Tensor:
            shares = uniform(next(draws), "draw", seeds[:, None], places).ravel()
            return uploaded((shares * choices).astype(np.int64), inputs.device)

        zeros = torch.zeros(1, inputs.shape[2], 1, 1, dtype=inputs.dtype)
        black = uploaded(self.spec.from_pixels(zeros)[0].numpy(), inputs.device)
        return transform.apply(inputs.flatten(0, 1), draw, black).reshape(inputs.shape)


def _seeded_call(function: Callable[[Any], Any], inputs: Any, seed: int) -> Any:
    device = next(iter(Collated(inputs, torch.empty(0)).leaves())).device
    with GLOBAL_GENERATORS_LOCK, borrowed_global_generators(device), torch.no_grad():
        seed_global_generators(seed, device)
        return function(inputs)


def _require_labelled_images(spec: DataSpec) -> None:
    if spec.positions or spec.target_shape:
        raise InputError(
            "data.augment: these transforms would move the pixels and leave their targets behind. "
            "Transform both in your Dataset, which is asked again in each epoch."
        )
    if len(spec.input_shape) != 3 or spec.kind not in ("image", "tensor") or spec.has_channels_last:
        raise InputError(
            "data.augment: these transforms take images of one shape, [channels, height, width]. "
            'For other inputs give a "file.py:function".'
        )


def _users(found: Any, spec: DataSpec) -> Callable[[Any], Any]:
    if type(found).__module__.startswith("torchvision."):
        _require_labelled_images(spec)
        return _ForEachImage(found, spec)
    if spec.positions or spec.target_shape:
        logger.warning("data.augment changes the inputs alone, so it must not move them.")
    function: Callable[[Any], Any] = found
    return function


def _named(name: str, options: dict[str, Any], spec: DataSpec) -> _Transform | Callable[[Any], Any]:
    if name in _BUILT_IN:
        return _BUILT_IN[name](**options)
    library = import_extra("torchvision.transforms.v2", "data.augment")
    name = name.removeprefix(_TORCHVISION)
    known = [known for known, value in vars(library).items() if isinstance(value, type)]
    if name not in known:
        raise InputError(f"data.augment: torchvision has no '{name}'. {suggest(name, known)}")
    with blame_input(f"data.augment: {name} failed", "Correct its options."):
        return _ForEachImage(getattr(library, name)(**options), spec)
