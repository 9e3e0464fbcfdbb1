"""How the axes of a stored sample become those that a model gets."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Array = NDArray[Any]
_CHANNELS = (1, 3, 4)


def ends_in_channels(shape: tuple[int, ...]) -> bool:
    """Whether a sample looks like an image of `[height, width, channels]`."""
    return len(shape) == 3 and shape[-1] in _CHANNELS and shape[0] not in _CHANNELS


class ArrayLayout(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str | None = None
    """That of the inputs in an .npz file, where the scenario gave it."""
    shape: tuple[int, ...]
    """A sample's, with its axes in the order in which they are stored."""
    channels_last: bool = False

    def fits(self, values: Array) -> bool:
        """Samples may be flat, or lack axes of length 1. Any other shape would be scrambled."""
        stored, own = ([n for n in axes if n != 1] for axes in (values.shape[1:], self.shape))
        return values.ndim > 0 and stored in (own, [math.prod(self.shape)])

    def arranged(self, values: Array) -> Array:
        values = values.reshape(len(values), *self.shape)
        return np.moveaxis(values, -1, 1) if self.channels_last else values
