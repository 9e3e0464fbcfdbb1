"""Completing a specification from samples: the vocabulary, the categories and the scaling."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.samples import Samples, SampleStore
from fedsim.data.spec import DataSpec
from fedsim.data.statistics import can_be_standardized, spread, with_statistics
from fedsim.data.vocabulary import Texts

Recode = Callable[[SampleStore], SampleStore]
"""From samples as they were read to samples in a fitted specification's numbering."""

_STANDARDISED_RANGE = (-3.0, 3.0)
_FIRST_ROWS = 10_000  # of a long table, which as a rule have every category


def fit(
    spec: DataSpec, texts: Texts | None, samples: SampleStore, standardize: bool
) -> tuple[DataSpec, Recode]:
    """The specification that these samples give. No other samples have a say in it."""
    if texts is not None:
        spec = spec.model_copy(update={"vocabulary": spec.vocabulary or texts.vocabulary(samples)})
        # Token ids have no scale, so the texts' numbers can stand in for them.
        return with_statistics(spec, samples, standardize), partial(texts.encode, spec=spec)
    spec, recode = with_categories_of(samples, spec)
    return with_statistics(spec, recode(samples), standardize), recode


def fit_in_public(
    spec: DataSpec,
    texts: Texts | None,
    train: SampleStore,
    held_out: dict[str, SampleStore],
    standardize: bool,
) -> tuple[DataSpec, Recode]:
    """For a private run, whose specification is published: on the server's own samples."""
    public = public_samples(held_out)
    if public is None:
        if texts is not None and not spec.vocabulary:
            raise _no_public_samples("the vocabulary", ", or give data.vocabulary")
        if spec.kind == "table":
            raise _no_public_samples("the table's specification")
        if standardize and can_be_standardized(spec, train):
            raise _no_public_samples("the scaling", ", or set data.standardize = false")
    return fit(_with_pixel_range_of(public, spec), texts, public or train, standardize)


def public_samples(held_out: dict[str, SampleStore]) -> SampleStore | None:
    return held_out.get("validation", held_out.get("test"))


def _no_public_samples(what: str, or_else: str = "") -> InputError:
    return InputError(
        f"privacy: {what} would show the clients' samples, and the server has none of its own to "
        f"take it from. Set data.test_fraction above 0{or_else}."
    )


def _with_pixel_range_of(public: SampleStore | None, spec: DataSpec) -> DataSpec:
    """A function's images are as dark and as bright as its darkest and brightest pixel."""
    if spec.pixel_range == (0, 1) or spec.input_scaling.divisor != 1:
        return spec
    low, high = _STANDARDISED_RANGE if public is None else spread(public).inputs.aminmax()
    return spec.model_copy(update={"pixel_range": (min(0.0, float(low)), max(1.0, float(high)))})


def with_categories_of(samples: SampleStore, spec: DataSpec) -> tuple[DataSpec, Recode]:
    """A category that these samples lack counts as an empty cell, and gets no name and no input."""
    numeric = len(spec.numeric_columns)
    columns = [name for name, levels in spec.categories.items() if levels]
    categories, renumbered = dict(spec.categories), {}
    for place, name in enumerate(columns, start=numeric):
        codes, count = samples.in_memory().inputs[:, place], len(categories[name]) + 1
        is_seen = codes[:_FIRST_ROWS].long().bincount(minlength=count) > 0
        if not is_seen[1:].all():
            is_seen = codes.long().bincount(minlength=count) > 0
        is_seen[0] = False
        categories[name] = tuple(categories[name][code - 1] for code in is_seen.nonzero()[:, 0])
        if categories[name]:
            renumbered[place] = is_seen.cumsum(0) * is_seen
    if categories == spec.categories:
        return spec, lambda samples: samples
    if not numeric and not renumbered:
        raise InputError(
            "data.path: every feature is empty in the rows that decide the categories. Fill one in."
        )
    fitted = spec.with_columns(spec.numeric_columns, categories)
    return fitted, partial(_renumber, numeric=numeric, renumbered=renumbered)


def _renumber(store: SampleStore, numeric: int, renumbered: dict[int, Tensor]) -> Samples:
    inputs, targets = store.in_memory().tensors
    codes = [numbers[inputs[:, place].long()] for place, numbers in renumbered.items()]
    return Samples(torch.column_stack([inputs[:, :numeric], *codes]), targets)
