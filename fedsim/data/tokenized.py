"""Texts for a pretrained model, which its own tokeniser encodes when a batch needs them."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.store import LazySamples
from fedsim.data.spec import DataSpec, InputForm
from fedsim.data.tokenizer import Tokenizer

_EXAMPLE_LENGTH = 8


@dataclass(frozen=True)
class _Encoded:
    encode: Callable[..., tuple[Tensor, Tensor]]
    """From a row of the columns, and the length, to the ids and the target."""
    columns: tuple[Any, ...]
    length: int

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        ids, target = self.encode(*(column[index] for column in self.columns), self.length)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": target}


def tokenized(
    texts: Sequence[str],
    labels: NDArray[Any],
    classes: tuple[str, ...],
    tokenizer: Tokenizer,
    length: int,
) -> tuple[DataSpec, LazySamples]:
    """Texts with a class or a row of numbers each."""
    rows = _Encoded(tokenizer.labelled, (texts, labels), length)
    return _spec(tokenizer, length, classes), _store(rows, tokenizer, labels, texts)


def for_language_model(
    texts: Sequence[str],
    answers: Sequence[str] | None,
    labels: NDArray[Any],
    classes: tuple[str, ...],
    tokenizer: Tokenizer,
    length: int,
) -> tuple[DataSpec, LazySamples]:
    """The labels only serve the partition."""
    is_masked = tokenizer.task == "masked-tokens"
    if is_masked and tokenizer.own.mask_token_id is None:
        raise InputError(
            "model.task: a masked language model needs a mask token, and its tokeniser has none. "
            "Add one, and save the tokeniser again."
        )
    if answers is None:
        rows = _Encoded(tokenizer.masked if is_masked else tokenizer.continued, (texts,), length)
    else:
        rows = _Encoded(tokenizer.answered, (texts, answers), length)
    spec = _for_each_token(_spec(tokenizer, length, classes))
    store = _store(rows, tokenizer, labels, [*texts, *(answers or ())], is_masked)
    return spec.model_copy(update={"next_token": True}), store


def tagged(
    sentences: Sequence[Sequence[str]],
    tags: Sequence[NDArray[Any]],
    classes: tuple[str, ...],
    tokenizer: Tokenizer,
    length: int,
) -> tuple[DataSpec, LazySamples]:
    """Lists of words, with a class for each word."""
    rows = _Encoded(tokenizer.tagged, (sentences, tags), length)
    contents = (repr((words, own.tolist())) for words, own in zip(sentences, tags, strict=True))
    store = _store(rows, tokenizer, np.zeros(len(tags), np.int64), contents)
    return _for_each_token(_spec(tokenizer, length, classes)), store


def _spec(tokenizer: Tokenizer, length: int, classes: tuple[str, ...]) -> DataSpec:
    if length > tokenizer.longest:
        raise InputError(
            f"data.length: the model takes at most {tokenizer.longest:,} tokens. Lower it."
        )
    shape = (min(length, _EXAMPLE_LENGTH),)
    end = tokenizer.own.eos_token_id or 1  # BART's classifier refuses a text without an end
    return DataSpec(
        kind="structured",
        input_shape=(),
        inputs=(
            InputForm(name="input_ids", dtype="int64", shape=shape, example=end),
            InputForm(name="attention_mask", dtype="int64", shape=shape),
        ),
        classes=classes,
        tokenizer=tokenizer.checksum,
    )


def _for_each_token(spec: DataSpec) -> DataSpec:
    update = {"positions": True, "target_name": "labels", "target_shape": spec.inputs[0].shape}
    return spec.model_copy(update=update)


def _store(
    rows: _Encoded,
    tokenizer: Tokenizer,
    labels: NDArray[Any],
    contents: Iterable[str],
    is_random: bool = False,
) -> LazySamples:
    reader = Reader(rows, Collation(padding={"input_ids": tokenizer.padding}), is_random=is_random)
    checksum = zlib.crc32("\0".join(contents).encode(errors="replace"), zlib.crc32(labels.data))
    sample_bytes = 3 * 8 * rows.length
    return LazySamples(
        reader, np.arange(len(rows)), torch.from_numpy(labels), sample_bytes, checksum
    )
