"""All that a site must tell for a federation's specification to be worked out."""

import logging
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from fedsim.core.errors import InputError, abridge
from fedsim.data.dataset import Dataset
from fedsim.data.fitting import with_categories_of
from fedsim.data.samples import SampleStore
from fedsim.data.spec import DataSpec
from fedsim.data.statistics import can_be_standardized, spread

logger = logging.getLogger(__name__)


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
    def of(cls, data: Dataset, min_rows: int) -> "SiteSummary":
        """From the training samples of data that is not fitted yet.

        What fewer than `min_rows` of them have is left out, since it might point to a person.
        """
        spec, train = data.spec, data.train
        if data.texts is None:
            spec, recode = with_categories_of(train, spec)
            train = recode(train)
        summary = cls(summary_format=1, samples=len(train), form=spec)
        if data.texts is not None and not spec.vocabulary:
            counts = data.texts.counts(train)
            summary.words = {w: n for w, n in sorted(counts.items()) if n >= min_rows}
        if spec.classes and not spec.positions and train.labels.dim() == 1:
            summary._keep_common_classes(train.labels, min_rows)
        if spec.multi_label:
            _require_common_labels(train, spec, min_rows)
        if spec.kind == "structured":
            return summary
        inputs, targets = (train if spec.kind == "table" else spread(train)).in_memory().tensors
        if spec.kind == "table":
            numeric = len(spec.numeric_columns)
            named = [(name, levels) for name, levels in spec.categories.items() if levels]
            for (name, levels), codes in zip(named, inputs.T[numeric:], strict=True):
                rows = codes.long().bincount(minlength=len(levels) + 1)
                summary.categories[name] = rows[1:].tolist()
            summary._keep_common_categories(min_rows)
            inputs = inputs[:, :numeric]
        if spec.kind == "table" or (spec.kind != "tokens" and can_be_standardized(spec, train)):
            summary.inputs = _moments(inputs, spec.input_scaling.divisor, min_rows)
        if spec.task == "regression" and not spec.positions:
            summary.targets = _moments(targets, 1, min_rows)
            summary.has_binary_targets = bool(((targets == 0) | (targets == 1)).all())
        return summary

    def _keep_common_classes(self, labels: Tensor, min_rows: int) -> None:
        rows = labels.long().bincount(minlength=len(self.form.classes)).tolist()
        counted = dict(zip(self.form.classes, rows, strict=True))
        if rare := [name for name, count in counted.items() if count < min_rows]:
            logger.warning(
                "The summary leaves out the rare class %s. Unless another site's summary has it, "
                "remove those samples from this device's data, or lower --min-rows.",
                abridge(map(repr, rare)),
            )
        common = tuple(name for name, count in counted.items() if count >= min_rows)
        self.form = self.form.model_copy(update={"classes": common})

    def _keep_common_categories(self, min_rows: int) -> None:
        categories = dict(self.form.categories)
        for name, rows in self.categories.items():
            common = {c: n for c, n in zip(categories[name], rows, strict=True) if n >= min_rows}
            if rare := len(rows) - len(common):
                logger.warning("The summary leaves out rare categories of '%s': %d.", name, rare)
            categories[name], self.categories[name] = tuple(common), list(common.values())
        self.categories = {name: rows for name, rows in self.categories.items() if rows}
        self.form = self.form.with_columns(self.form.numeric_columns, categories)


def _require_common_labels(train: SampleStore, spec: DataSpec, min_rows: int) -> None:
    """Every site must have all the labels of a multi-label task, so none can be left out."""
    rows = train.whole().targets.sum(dim=0).tolist()
    if rare := [name for name, n in zip(spec.targets, rows, strict=True) if 0 < n < min_rows]:
        raise InputError(
            f"The summary would name the label {abridge(map(repr, rare))}, which fewer than "
            f"{min_rows} samples have. Remove that label, or lower --min-rows."
        )


def _moments(values: Tensor, divisor: float, min_rows: int) -> list[Moments]:
    """For each feature of a matrix or channel of images, and otherwise overall."""
    channels = values.transpose(0, 1) if values.dim() in (2, 4) else values[None]
    found = []
    for channel in channels:
        known = (own := channel.numpy())[~np.isnan(own)] / np.float64(divisor)
        if known.size / own.size * len(values) < min_rows - 0.5:
            known = known[:0]
        mean, variance = (known.mean(), known.var()) if known.size else (0, 0)
        found.append(Moments(share=known.size / own.size, mean=mean, variance=variance))
    return found
