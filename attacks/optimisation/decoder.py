"""Images from their hidden features, by a decoder that is fitted to the attacker's public images.

Where there are fewer features than pixels, many images have the same features. The decoder picks
the one that is most like the public ones.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

LEAST_PUBLIC_IMAGES = 100

_RANDOM_FEATURES, _COPIES, _RIDGE = 1000, 12_000, 0.003
_BLOCKS = 12
_NEAREST, _NEIGHBOURS, _MOST_VALUES = 50, 2000, 2**26

Encoder = Callable[[Tensor, float], Tensor]
"""The features of images, at this share of the way along the client's path."""


class Decoder:
    """Ridge regression from the features, and from random ReLU features of them, to the pixels."""

    @torch.no_grad()
    def __init__(self, encode: Encoder, public: Tensor, generator: torch.Generator) -> None:
        images = _augmented(public, generator)
        # The client's features drift during its steps, so the decoder learns from the whole path.
        blocks = images.tensor_split(_BLOCKS)
        features = torch.cat([encode(own, n / (_BLOCKS - 1)) for n, own in enumerate(blocks)])
        width, self._shape = features.shape[1], images.shape[1:]
        self._mean = features.mean(dim=0)
        self.deviation = (features - self._mean).std() + 1e-12
        mix = torch.randn(width, _RANDOM_FEATURES, generator=generator, dtype=features.dtype)
        self._mix = mix / width**0.5
        lifted = self._lifted(features)
        gram = (lifted.T @ lifted).double() + _RIDGE * len(lifted) * torch.eye(lifted.shape[1])
        self._weights = torch.linalg.solve(gram, (lifted.T @ images.flatten(1)).double()).to(lifted)
        self._decoded = self(features).flatten(1)
        self._errors = images.flatten(1) - self._decoded

    def error_bases(self, features: Tensor) -> Tensor:
        """For each image, rows of which its error is about a standard normal combination.

        They are the errors on the public images that are most like it, and the nearest weigh most.
        """
        distances = torch.cdist(self(features).flatten(1), self._decoded)
        affordable = max(1, _MOST_VALUES // (len(features) * self._errors.shape[1]))
        count = min(_NEIGHBOURS, affordable, len(self._errors))
        shares = 1 / (torch.arange(count).to(distances) + _NEAREST)
        errors = self._errors[distances.topk(count, largest=False).indices]
        return errors.mul_((shares / shares.sum()).sqrt()[:, None])

    def __call__(self, features: Tensor) -> Tensor:
        pixels: Tensor = self._lifted(features) @ self._weights
        return pixels.view(-1, *self._shape).clamp(0, 1)

    def _lifted(self, features: Tensor) -> Tensor:
        scaled = (features - self._mean) / self.deviation
        return functional.pad(torch.cat([scaled, (scaled @ self._mix).relu()], 1), (0, 1), value=1)


def _augmented(images: Tensor, generator: torch.Generator) -> Tensor:
    """With copies that are shifted by a pixel and, for photographs, mirrored."""
    height, width = images.shape[2:]
    padded, copies = functional.pad(images, (1, 1, 1, 1), mode="replicate"), [images]
    for number in range(1, min(_COPIES // len(images), _MOST_VALUES // images.numel())):
        top, left = torch.randint(3, (2,), generator=generator).tolist()
        shifted = padded[..., top : top + height, left : left + width]
        copies.append(shifted.flip(3) if images.shape[1] == 3 and number % 2 else shifted)
    return torch.cat(copies)[torch.randperm(len(copies) * len(images), generator=generator)]
