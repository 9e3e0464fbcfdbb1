"""From raw data to training, validation and test samples, with a frozen specification."""

import logging
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers, choose
from fedsim.data.conformance import conform_to_spec
from fedsim.data.lazy.store import LazySamples
from fedsim.data.private_checksum import private_checksum
from fedsim.data.public_spec import (
    no_public_samples,
    public_samples,
    with_categories_of,
    with_pixel_range_of,
)
from fedsim.data.samples import ClientData, SampleStore
from fedsim.data.source import AnalyticObjective, DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec
from fedsim.data.statistics import can_be_standardized, with_statistics

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """Unscaled samples; `spec.prepare` scales them once the model's precision is known."""

    spec: DataSpec
    train: SampleStore
    held_out: dict[str, SampleStore]
    """`test` and `validation`, where they exist."""
    groups: Integers | None
    objective: AnalyticObjective | None = None
    by_client: dict[str, ClientData] = field(default_factory=dict)
    """The clients' own `test` and `validation` parts, where they have them."""
    is_private: bool = False
    group_names: tuple[str, ...] = ()

    def prepared_parts(self, dtype: torch.dtype) -> dict[str, ClientData]:
        """`by_client`, as the model sees it."""
        prepare = partial(self.spec.prepare, dtype=dtype)
        return {split: part.mapped(prepare) for split, part in self.by_client.items()}

    def checksum(self, owners: Integers) -> str:
        """A checksum of the samples and of the clients that own them."""
        splits = self.train, *self.held_out.values(), *(p.samples for p in self.by_client.values())
        whole = checksum(splits, self.spec, zlib.crc32(owners.astype("<i8").data))
        if not self.is_private:
            return whole
        # The checksum of a store that is read batch by batch covers all that its reader has.
        in_memory = [held for held in self.held_out.values() if not isinstance(held, LazySamples)]
        sizes = zlib.crc32(np.bincount(owners).astype("<i8").data)
        return private_checksum(checksum(in_memory, self.spec, sizes), whole)


def checksum(stores: Iterable[SampleStore], spec: DataSpec, start: int = 0) -> str:
    for store in stores:
        for tensor in _contents(store, spec):
            start = zlib.crc32(tensor.contiguous().numpy().data, start)
    return f"{start:08x}"


def _contents(store: SampleStore, spec: DataSpec) -> Iterator[Tensor]:
    if isinstance(store, LazySamples):
        yield from (torch.tensor([store.checksum]), torch.from_numpy(store.indices))
    else:
        samples = store.in_memory()
        yield from spec.expanded_blocks(samples.inputs)
        yield samples.targets


def load_dataset(source: DataSource, wanted: Wanted) -> Dataset:
    raw, seed = source.load(wanted), wanted.seed
    if (begun := wanted.begun_with) is not None:
        settled: dict[str, object] = (
            {"vocabulary": begun.vocabulary} if raw.texts is not None else {}
        )
        settled |= {"binary_targets": begun.binary_targets}
        raw = replace(raw, spec=raw.spec.model_copy(update=settled))
    if wanted.spec is not None:
        raw = conform_to_spec(raw, wanted.spec)
    else:
        _warn_of_unused_options(source, raw)
    rows = np.arange(len(raw.train))
    held_out: dict[str, SampleStore] = {} if raw.test is None else {"test": raw.test}
    if raw.test is None and source.test_fraction:
        rows, held_out["test"] = _hold_out(raw, rows, source.test_fraction, seed, "test")
    if "test" in held_out and (size := len(held_out["test"])) > (source.test_size or size):
        held_out["test"] = held_out["test"][choose(source.test_size or size, size, 0, "test size")]
    if source.train_size is not None:
        if source.train_size > len(rows):
            raise InputError(
                f"data.train_size: {source.train_size:,} is more than the {len(rows):,} training "
                "samples that there are. Lower it, or leave it out."
            )
        rows = rows[: source.train_size]
    if raw.validation is not None:
        held_out["validation"] = raw.validation
    elif source.validation_fraction:
        fraction = source.validation_fraction
        rows, held_out["validation"] = _hold_out(raw, rows, fraction, seed, "validation")
    train = raw.train if len(rows) == len(raw.train) else raw.train[rows]
    groups = None if raw.groups is None else raw.groups.numbers[rows]
    if wanted.is_private and wanted.spec is None:
        spec, train, held_out = _fitted_in_public(raw, train, held_out, source.standardize)
    else:
        spec, train, held_out = _encoded(raw, train, held_out, fitted_on=train)
        spec = wanted.spec or with_statistics(spec, train, source.standardize)
    names = () if raw.groups is None else raw.groups.names
    return Dataset(
        spec,
        train,
        held_out,
        groups,
        raw.objective,
        is_private=wanted.is_private,
        group_names=names,
    )


def _encoded(
    raw: RawData, train: SampleStore, held_out: dict[str, SampleStore], fitted_on: SampleStore
) -> tuple[DataSpec, SampleStore, dict[str, SampleStore]]:
    """With token ids in place of texts."""
    if (texts := raw.texts) is None:
        return raw.spec, train, held_out
    vocabulary = raw.spec.vocabulary or texts.vocabulary(fitted_on)
    spec = raw.spec.model_copy(update={"vocabulary": vocabulary})
    encoded: dict[str, SampleStore] = {n: texts.encode(held, spec) for n, held in held_out.items()}
    return spec, texts.encode(train, spec), encoded


def _fitted_in_public(
    raw: RawData, train: SampleStore, held_out: dict[str, SampleStore], standardize: bool
) -> tuple[DataSpec, SampleStore, dict[str, SampleStore]]:
    """For a private run, whose specification is published with its model."""
    public = public_samples(held_out)
    raw = replace(raw, spec=with_pixel_range_of(public, raw.spec))
    if public is None:
        if raw.texts is not None and not raw.spec.vocabulary:
            raise no_public_samples("the vocabulary", ", or give data.vocabulary")
        if raw.spec.kind == "table":
            raise no_public_samples("the table's specification")
        if standardize and can_be_standardized(raw.spec, train):
            raise no_public_samples("the scaling", ", or set data.standardize = false")
    spec, train, held_out = _encoded(raw, train, held_out, fitted_on=public or train)
    if public is not None and spec.categories:
        spec, held_out = with_categories_of(public, spec, held_out | {"train": train})
        train = held_out.pop("train")
    return with_statistics(spec, public_samples(held_out) or train, standardize), train, held_out


def _warn_of_unused_options(source: DataSource, raw: RawData) -> None:
    reasons = {
        "test_fraction": raw.test is not None and "the data has a test set of its own",
        "validation_fraction": raw.validation is not None
        and "the data has a validation set of its own",
        "standardize": not can_be_standardized(raw.spec, raw.train)
        and "this data has no inputs or targets that could be scaled",
    }
    for option, reason in reasons.items():
        if reason and getattr(source, option) != type(source).model_fields[option].default:
            logger.warning("data.%s has no effect: %s.", option, reason)


def _hold_out(
    raw: RawData, rows: Integers, fraction: float, seed: int, purpose: str
) -> tuple[Integers, SampleStore]:
    count = max(1, round(fraction * len(rows)))
    if count >= len(rows):
        raise InputError(
            f"data.{purpose}_fraction: holding out {fraction} of {len(rows)} samples leaves none "
            "to train on. Lower it; 0 is allowed."
        )
    mention_random_transforms(raw.train, purpose, "return a Dataset for them")
    chosen = choose(count, len(rows), seed, f"hold out {purpose}")
    return np.delete(rows, chosen), raw.train[rows[chosen]]


def mention_random_transforms(train: SampleStore, purpose: str, remedy: str) -> None:
    if isinstance(train, LazySamples) and train.reader.is_random:
        logger.warning(
            "The %s samples are held out from a Dataset with random transforms, and so get those "
            "too. To avoid that, %s.",
            *(purpose, remedy),
        )
