"""Data from the user's own function."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from fedsim.core import user_code
from fedsim.core.errors import InputError, abridge, blame_input, suggest
from fedsim.core.named_sets import SERVER, can_name_a_set
from fedsim.core.options import FunctionOptions
from fedsim.core.randomness import seeded
from fedsim.data.inference import TaskName, raw_data
from fedsim.data.lazy.collation import Collation, as_tensor, lone_input
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.survey import SPLIT_WORDS, Survey, mention_padding, survey
from fedsim.data.samples import IGNORE_INDEX, Samples
from fedsim.data.source import RawData, SurveyedSource, Wanted

logger = logging.getLogger(__name__)

_SPLIT_KEYS = {
    "train": ("train",),
    "test": ("test",),
    "validation": ("validation", "val", "valid"),
    SERVER: (SERVER,),
}
_FORMS = (
    "Return (inputs, targets) or a torch Dataset of such pairs; two of those, for training and "
    'testing; or a dict with "train" and "test".'
)


class DataFunction(SurveyedSource, FunctionOptions):
    """Your function, which takes any further keys of the section as its arguments.

    It returns `(inputs, targets)` or a map-style `Dataset`; a pair of those, for training and
    testing; or a dict with "train", optionally "test", "validation", "test_sets", "server" and
    "collate", and a column that names each training sample's client. One such as "test_client"
    does so for the test samples.
    """

    standardize: bool = False
    """Scale inputs and regression targets to zero mean and unit variance."""
    task: TaskName | None = None
    """Left out: classification if the targets are integers."""
    target: str | None = None
    """The target's key, where samples are dicts. Left out: "labels", "label" or "target"."""
    collate: str | None = None
    """A "file.py:function" from a list of samples to a batch. Left out: they are stacked, and
    padded at the end where their shapes differ."""
    ignore_index: int | None = None
    """The target that is not scored. Left out: -100."""

    yielding_options = frozenset(
        {
            "augment",
            "collate",
            "ignore_index",
            "in_memory",
            "server_fraction",
            "target",
            "test_size",
        }
    )

    def load(self, wanted: Wanted) -> RawData:
        with seeded(wanted.seed, "data function"):
            result = self.call("data")
            collation = self._collation(result, wanted)
            with blame_input("data.name: reading the function's result failed", _FORMS):
                splits = {
                    name: self._survey(name, part, collation, wanted)
                    for name, part in _parts(result).items()
                }
        train = splits["train"]
        if wanted.spec is None:
            self._warn_of_what_is_unused(result, train, wanted)
            mention_padding(train, collation)
        raw = raw_data(splits, self.task)
        if self.ignore_index is not None and not (raw.spec.classes or raw.spec.positions):
            raise InputError(
                "data.ignore_index: in a regression whose targets have one shape, every target is "
                "scored. Leave those samples out, or skip the value in a model.loss of your own."
            )
        if (column := wanted.column) is None:
            return raw
        usual = {split: own for split, own in splits.items() if split in SPLIT_WORDS}
        names = {split: _client_names(result, column, split, own) for split, own in usual.items()}
        return raw.with_clients(names) if names["train"] else raw

    def _collation(self, result: Any, wanted: Wanted) -> Collation:
        collate = result.get("collate") if isinstance(result, Mapping) else None
        if self.collate is not None:
            if not user_code.is_reference(self.collate):
                raise InputError('data.collate: name a function, as "file.py:function".')
            collate = user_code.load(self.collate, "data.collate")
        ignored = IGNORE_INDEX if self.ignore_index is None else self.ignore_index
        padding = {"input_ids": wanted.tokenizer.padding} if wanted.tokenizer else {}
        return Collation(self.target, wanted.column, collate, ignored, padding)

    def _survey(self, split: str, part: Any, collation: Collation, wanted: Wanted) -> Survey:
        word = SPLIT_WORDS.get(split, split)
        if type(part) is TensorDataset and len(part.tensors) == 2 and not collation.collate:
            part = part.tensors
        elif isinstance(part, IterableDataset):
            part = [torch.cat(batches) for batches in zip(*DataLoader(part, 512), strict=True)]
        elif _is_dataset(part):
            call = type(self).function, dict(self.model_extra or {})
            reopen = partial(_split_anew, *call, wanted.seed, split)
            return survey(Reader(part, collation, word, reopen=reopen), self.in_memory)
        inputs, targets = map(as_tensor, part)
        if len(inputs) != len(targets) or not len(inputs):
            raise InputError(
                f"data.name: the function returned {len(inputs):,} inputs and {len(targets):,} "
                f"targets. They must be as many, and not none. {_FORMS}"
            )
        if collation.collate:
            pairs = TensorDataset(inputs, targets)
            return survey(Reader(pairs, collation, word), self.in_memory)
        return Survey.of_tensors(Samples(lone_input(inputs), targets), collation.ignore_index)

    def _warn_of_what_is_unused(self, result: Any, train: Survey, wanted: Wanted) -> None:
        if isinstance(result, Mapping):
            _warn_of_unused_keys(result, wanted.column, train.size)
        if self.target is not None and train.names[1] is None:
            raise InputError(
                "data.target: it names a key of samples that are dicts, and these are not. Remove "
                "it, or give your function an argument named 'target'."
            )
        if self.in_memory is False and isinstance(train.store, Samples):
            logger.warning("data.in_memory has no effect: the function returns whole tensors.")


def _split_anew(
    function: Callable[..., Any], options: dict[str, Any], seed: int, split: str
) -> Any:
    with seeded(seed, "data function"):
        return _parts(function(**options))[split]


def _is_dataset(value: Any) -> bool:
    """Whether it is indexed by sample, as are a `Dataset` and a list of samples."""
    if isinstance(value, list) and value:
        first = value[0]  # a tuple of numbers is a row of inputs, and a short list holds splits
        is_sample = isinstance(first, tuple) and not all(map(np.isscalar, first))
        return isinstance(first, Mapping) or (is_sample and len(value) > 4)
    is_indexed = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    is_other = isinstance(value, list | tuple | Mapping | str) or hasattr(value, "__array__")
    return isinstance(value, Dataset) or (is_indexed and not is_other)


def _parts(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping) and result.get("train") is not None:
        return {split: result[key] for split, key in _split_keys(result).items()} | _test_sets(
            result
        )
    return dict(zip(("train", "test"), _train_and_test(result), strict=False))


def _test_sets(result: Mapping[Any, Any]) -> dict[str, Any]:
    sets = {} if result.get("test_sets") is None else result["test_sets"]
    if not isinstance(sets, Mapping):
        raise InputError('data.name: "test_sets" must be a dict, as in {"rotated": samples}.')
    for name in sets:
        if not can_name_a_set(name):
            raise InputError(
                f"data.name: a test set cannot be called {name!r}. Choose a word, such as "
                '"rotated", with which none of fedsim\'s metrics begins.'
            )
    return dict(sets)


def _split_keys(result: Mapping[Any, Any]) -> dict[str, str]:
    """The key under which the function returned each split."""
    given = {s: [k for k in keys if result.get(k) is not None] for s, keys in _SPLIT_KEYS.items()}
    return {split: keys[0] for split, keys in given.items() if keys}


def _warn_of_unused_keys(result: Mapping[Any, Any], column: str | None, samples: int) -> None:
    splits = _split_keys(result)
    used = {"collate", "test_sets", *splits.values()}
    used |= {key for split in splits if column and (key := _client_key(result, column, split))}
    unused = [key for key, value in result.items() if key not in used and value is not None]
    if not unused:
        return
    remedy = (
        'The keys that are used are "train", "test", "validation", "test_sets", "server" and '
        "partition.column."
    )
    for key in unused[::-1] if column is None else ():
        with suppress(TypeError):
            if len(result[key]) == samples:
                remedy = (
                    f'To make "{key}" decide the clients, set partition.kind = "column" and '
                    f'partition.column = "{key}".'
                )
    logger.warning("data.name: not using the data's %s. %s", abridge(map(repr, unused)), remedy)


def _train_and_test(result: Any) -> list[Any]:
    if _is_dataset(result):
        return [result]
    if isinstance(result, tuple | list) and len(result) == 4:
        return [result[:2], result[2:]]
    if isinstance(result, tuple | list) and len(result) == 2:
        nested = isinstance(result[0], tuple) or _is_dataset(result[0])
        nested |= (
            isinstance(result[0], list) and len(result[0]) == 2 and hasattr(result[0][0], "shape")
        )
        return [part for part in result if part is not None] if nested else [result]
    raise InputError(f"data.name: the function returned a {type(result).__name__}. {_FORMS}")


def _client_key(result: Any, column: str, split: str) -> str | None:
    """The key of the function's dict that names the clients of this split's samples."""
    keys = [f"{name}_{column}" for name in _SPLIT_KEYS[split]]
    keys = [column, *keys] if split == "train" else keys
    return next((key for key in keys if isinstance(result, Mapping) and key in result), None)


def _client_names(result: Any, column: str, split: str, found: Survey) -> list[Any]:
    """Nothing, if neither the function's dict nor the samples have them."""
    if (key := _client_key(result, column, split)) is None:
        if split == "train" and isinstance(result, Mapping) and not found.clients:
            hint = suggest(column, map(str, result))
            raise InputError(f"partition.column: the data function returns no '{column}'. {hint}")
        return found.clients
    given = result[key]
    # Use objects, since NumPy would round long numbers of mixed signs to floats.
    values = np.asarray(given, object if isinstance(given, list | tuple) else None).ravel()
    if len(values) != found.size:
        raise InputError(
            f"partition.column: '{key}' has {len(values):,} values for {found.size:,} "
            f"{SPLIT_WORDS[split]} samples. Give one for each."
        )
    return list(values.tolist())
