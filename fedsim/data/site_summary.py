"""All that a site must tell for a federation's specification to be worked out."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from fedsim.data.dataset import Dataset
from fedsim.data.fitting import with_categories_of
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
    def of(cls, data: Dataset) -> "SiteSummary":
        """From the training samples of data that is not fitted yet."""
        spec, train = data.spec, data.train
        if data.texts is None:
            spec, recode = with_categories_of(train, spec)
            train = recode(train)
        summary = cls(summary_format=1, samples=len(train), form=spec)
        if data.texts is not None and not spec.vocabulary:
            counts = data.texts.counts(train)
            summary.words = {w: n for w, n in sorted(counts.items()) if n >= _LEAST_TEXTS}
        if spec.kind == "structured":
            return summary
        inputs, targets = (train if spec.kind == "table" else spread(train)).in_memory().tensors
        if spec.kind == "table":
            numeric = len(spec.numeric_columns)
            named = [(name, levels) for name, levels in spec.categories.items() if levels]
            for (name, levels), codes in zip(named, inputs.T[numeric:], strict=True):
                rows = codes.long().bincount(minlength=len(levels) + 1)
                summary.categories[name] = rows[1:].tolist()
            inputs = inputs[:, :numeric]
        if spec.kind == "table" or (spec.kind != "tokens" and can_be_standardized(spec, train)):
            summary.inputs = _moments(inputs, spec.input_scaling.divisor)
        if spec.task == "regression" and not spec.positions:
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
