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
from fedsim.core.named_sets import SERVER
from fedsim.core.randomness import Integers, choose
from fedsim.data.class_order import with_order_of
from fedsim.data.conformance import conform_to_spec
from fedsim.data.fitting import Recode, fit, fit_in_public
from fedsim.data.lazy.store import LazySamples
from fedsim.data.overlap import require_apart_from_test_sets
from fedsim.data.private_checksum import private_checksum
from fedsim.data.samples import ClientData, SampleStore
from fedsim.data.source import AnalyticObjective, DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec
from fedsim.data.statistics import can_be_standardized
from fedsim.data.targets import require_clear_task
from fedsim.data.vocabulary import Texts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """Unscaled samples; `spec.prepare` scales them once the model's precision is known."""

    spec: DataSpec
    train: SampleStore
    held_out: dict[str, SampleStore]
    """`test`, `validation`, named test sets and `server`, where they exist."""
    groups: Integers | None
    objective: AnalyticObjective | None = None
    by_client: dict[str, ClientData] = field(default_factory=dict)
    """The clients' own `test` and `validation` parts, where they have them."""
    held_owners: dict[str, Integers] = field(default_factory=dict)
    """The client of each sample in `held_out`, or -1, for the splits that name their clients."""
    is_private: bool = False
    is_carved: bool = False
    """Whether some of `held_out` was cut from the training samples, and did not come apart."""
    group_names: tuple[str, ...] = ()
    texts: Texts | None = None
    """Until the data is `fitted`, a text's input is its number among these."""

    def recoded(self, spec: DataSpec, recode: Recode) -> "Dataset":
        return replace(
            self,
            spec=spec,
            train=recode(self.train),
            held_out={split: recode(held) for split, held in self.held_out.items()},
            by_client={split: part.mapped(recode) for split, part in self.by_client.items()},
            texts=None,
        )

    def prepared_parts(self, dtype: torch.dtype) -> dict[str, ClientData]:
        """`by_client`, as the model sees it."""
        prepare = partial(self.spec.prepare, dtype=dtype)
        return {split: part.mapped(prepare) for split, part in self.by_client.items()}

    def checksum(self, owners: Integers) -> str:
        """A checksum of the samples and of the clients that own them."""
        parts = (p.samples for split, p in self.by_client.items() if split not in self.held_owners)
        splits = self.train, *self.held_out.values(), *parts
        whole = checksum(splits, self.spec, zlib.crc32(owners.astype("<i8").data))
        if not self.is_private:
            return whole
        # The checksum of a store that is read batch by batch covers all that its reader has.
        in_memory = [held for held in self.held_out.values() if not isinstance(held, LazySamples)]
        sizes = zlib.crc32(np.bincount(owners).astype("<i8").data)
        return private_checksum(checksum(in_memory, self.spec, sizes), whole)


def with_test_sets(
    held_out: dict[str, SampleStore], sets: dict[str, SampleStore], key: str
) -> dict[str, SampleStore]:
    """`key` is the one that asks for them."""
    if taken := sorted(sets.keys() & held_out.keys()):
        raise InputError(f"{key}: it makes a test set '{taken[0]}'. Rename that of the data.")
    return held_out | sets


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
    """For data of which no client holds anything out."""
    return fitted(read_dataset(source, wanted), source, wanted)


def fitted(data: Dataset, source: DataSource, wanted: Wanted) -> Dataset:
    """With the specification that is wanted, or else with one from the training samples.

    Call it when all test samples, the clients' too, have been set aside.
    """
    if wanted.spec is not None:
        if data.texts is None:
            return data
        spec, recode = data.spec, partial(data.texts.encode, spec=data.spec)
        return _with_known_words(data.recoded(spec, recode))
    if data.is_private:
        found = fit_in_public(data.spec, data.texts, data.train, data.held_out, source.standardize)
    else:
        found = fit(data.spec, data.texts, data.train, source.standardize)
    return _with_known_words(data.recoded(*found))


def _with_known_words(data: Dataset) -> Dataset:
    if data.spec.vocabulary and not data.train.in_memory().inputs.any():
        raise InputError(
            "data.vocabulary: no word of the vocabulary occurs in these texts. Check "
            "data.text, data.vocabulary and data.stop_words."
        )
    return data


def read_dataset(source: DataSource, wanted: Wanted) -> Dataset:
    """The samples, less the server's. Nothing has been fitted on them yet."""
    raw, seed = _read(source, wanted), wanted.seed
    rows = np.arange(len(raw.train))
    given_apart = {split for split in ("test", "validation") if getattr(raw, split) is not None}
    held_out: dict[str, SampleStore] = {} if raw.test is None else {"test": raw.test}
    if raw.test is None and source.test_fraction:
        rows, held_out["test"] = _hold_out(raw, rows, source.test_fraction, seed, "test")
    held_owners = dict(raw.held_owners)
    if "test" in held_out and (size := len(held_out["test"])) > (source.test_size or size):
        chosen = choose(source.test_size or size, size, 0, "test size")
        held_out["test"] = held_out["test"][chosen]
        held_owners |= {"test": held_owners["test"][chosen]} if "test" in held_owners else {}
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
    if SERVER not in raw.further and source.server_fraction:
        rows, held_out[SERVER] = _hold_out(raw, rows, source.server_fraction, seed, SERVER)
    train = raw.train if len(rows) == len(raw.train) else raw.train[rows]
    if SERVER in raw.further:
        require_apart_from_test_sets(held_out | raw.further, train)
    groups = None if raw.groups is None else raw.groups.numbers[rows]
    names = () if raw.groups is None else raw.groups.names
    return Dataset(
        raw.spec,
        train,
        held_out | raw.further,
        groups,
        raw.objective,
        held_owners=held_owners,
        is_private=wanted.is_private,
        is_carved=bool(held_out.keys() - given_apart),
        group_names=names,
        texts=raw.texts,
    )


def _read(source: DataSource, wanted: Wanted) -> RawData:
    if wanted.spec is not None:
        if source.leaves_task_open:
            source = source.model_copy(update={"task": wanted.spec.task})
        return conform_to_spec(source.load(wanted), wanted.spec)
    raw = source.load(wanted)
    if source.leaves_task_open:
        require_clear_task(raw.spec, raw.train.labels.numpy(), wanted.has_own_loss)
    _warn_of_unused_options(source, raw)
    return conform_to_spec(raw, with_order_of(wanted.model_classes, raw.spec))


def _warn_of_unused_options(source: DataSource, raw: RawData) -> None:
    reasons = {
        "test_fraction": raw.test is not None and "the data has a test set of its own",
        "validation_fraction": raw.validation is not None
        and "the data has a validation set of its own",
        "server_fraction": SERVER in raw.further and "the data has samples for the server",
        "test_size": raw.test is None and not source.test_fraction and "there is no test set",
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
