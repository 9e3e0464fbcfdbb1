"""Clipping and Gaussian noise."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedsim.core.errors import InputError, suggest
from fedsim.core.randomness import hashed
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.federation.cohort import Descent
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.training.layout import Packing
from fedsim.training.noise import NoiseSource

NOISE_PURPOSE = "privacy"


@dataclass(frozen=True)
class Mechanism:
    """Whiten by `scales`, clip, add isotropic noise, and unwhiten: the usual accounting holds."""

    clip_norm: float
    noise_multiplier: float
    on_client: bool
    scales: Tensor
    """Each coordinate's relative deviation, with mean square 1."""
    source: NoiseSource
    for_samples: bool = False
    """Whether local training clips and noises instead, by DP-SGD."""

    @classmethod
    def of(
        cls, settings: PrivacySettings, noise: float, scales: Tensor, source: NoiseSource
    ) -> "Mechanism":
        on_client, for_samples = settings.noise_at == "client", settings.unit == "sample"
        return cls(settings.clip_norm, noise, on_client, scales, source, for_samples)

    def clip(self, steps: Tensor) -> Tensor:
        """A step that is not finite becomes zero: rejecting it would tell on the client."""
        norms = torch.linalg.vector_norm(steps / self.scales.to(steps), dim=1, keepdim=True)
        clipped = steps * (self.clip_norm / norms.clamp(min=self.clip_norm))
        return torch.where(norms.isfinite(), clipped, 0)

    @cached_property
    def deviations(self) -> Tensor:
        return self.noise_multiplier * self.clip_norm * self.scales

    def noised_sum(self, total: Tensor, seed: int, round: int) -> Tensor:
        """At the server. `total` is overwritten."""
        if self.noise_multiplier:
            labels = hashed(seed, NOISE_PURPOSE, round)
            self.source.add_to(total[None], self.deviations, labels, wide=False)
        return total

    def applied(self, descent: Descent, result: Tensor) -> Tensor:
        """The trained models, with their steps clipped and, on the client, noised."""
        if self.for_samples:
            return result
        steps = self.clip(result - descent.start)
        if self.on_client and self.noise_multiplier:
            training, trainer = descent.training, descent.training.trainer
            labels = hashed(trainer.seed, NOISE_PURPOSE, training.round, training.clients)
            self.source.add_to(steps, self.deviations, labels)
        return steps.add_(descent.start)


def noise_scales(settings: PrivacySettings, packing: Packing) -> Tensor:
    """Deviations for each coordinate, with the total variance of isotropic noise."""
    variances = torch.ones(packing.size, dtype=torch.float64)
    pieces = dict(
        zip(packing.names, variances.split([s.numel() for s in packing.shapes]), strict=True)
    )
    for layer, variance in settings.variances.items():
        named = [piece for name, piece in pieces.items() if f"{name}.".startswith(f"{layer}.")]
        if not named:
            raise InputError(
                f"privacy.variances: there is no layer '{layer}'. {suggest(layer, pieces)}"
            )
        for piece in named:
            piece.fill_(variance)
    if settings.variances_file is not None:
        stored = load_tensors(settings.variances_file, "Save it as safetensors.")
        for name, piece in pieces.items():
            values = stored.get(name, torch.empty(0)).flatten()
            if len(values) != len(piece) or not (values.isfinite() & (values > 0)).all():
                raise InputError(
                    f"privacy.variances_file: '{name}' needs {len(piece):,} positive numbers."
                )
            piece *= values
    return (variances / variances.mean()).sqrt()
