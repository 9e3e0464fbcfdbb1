"""All that a site must tell for a federation's specification to be worked out."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from fedsim.data.source import RawData
from fedsim.data.spec import DataSpec
from fedsim.data.statistics import can_be_standardized, spread

_LEAST_TEXTS = 2  # a word of a single text may be somebody's name


class Moments(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    share: NonNegativeFloat
    """Of the samples, those that have a value."""
    mean: float
    variance: NonNegativeFloat


class SiteSummary(BaseModel):
    summary_format: Literal[1]
    samples: PositiveInt
    form: DataSpec
    """Without statistics."""
    inputs: list[Moments] = []
    """For each numeric column, or each channel."""
    targets: list[Moments] = []
    has_binary_targets: bool = False
    categories: dict[str, list[NonNegativeInt]] = {}
    """How many rows have each."""
    words: dict[str, PositiveInt] = {}
    """How many texts have each."""

    @classmethod
    def of(cls, raw: RawData) -> "SiteSummary":
        spec = raw.spec
        summary = cls(summary_format=1, samples=len(raw.train), form=spec)
        if raw.texts is not None:
            counts = {} if spec.vocabulary else raw.texts.counts(raw.train)
            summary.words = {w: n for w, n in sorted(counts.items()) if n >= _LEAST_TEXTS}
        elif spec.kind != "structured":
            inputs, targets = (
                (raw.train if spec.kind == "table" else spread(raw.train)).in_memory().tensors
            )
            if spec.kind == "table":
                numeric = len(spec.features) - spec.indicators
                named = [(name, levels) for name, levels in spec.categories.items() if levels]
                for (name, levels), codes in zip(named, inputs.T[numeric:], strict=True):
                    summary.categories[name] = (
                        codes.long().bincount(minlength=len(levels) + 1)[1:].tolist()
                    )
                inputs = inputs[:, :numeric]
            if spec.kind == "table" or (
                spec.kind != "tokens" and can_be_standardized(spec, raw.train)
            ):
                summary.inputs = _moments(inputs, spec.input_scaling.divisor)
            if spec.targets and not spec.classes and not spec.positions:
                summary.targets = _moments(targets, 1)
                summary.has_binary_targets = bool(((targets == 0) | (targets == 1)).all())
        return summary


def _moments(values: Tensor, divisor: float) -> list[Moments]:
    """For each feature of a matrix or channel of images, and otherwise overall."""
    channels = values.transpose(0, 1) if values.dim() in (2, 4) else values[None]
    found = []
    for channel in channels:
        known = (own := channel.numpy())[~np.isnan(own)] / np.float64(divisor)
        mean, variance = (known.mean(), known.var()) if known.size else (0, 0)
        found.append(Moments(share=known.size / own.size, mean=mean, variance=variance))
    return found
