"""Texts for a pretrained model, which its own tokeniser encodes when a batch needs them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.store import LazySamples
from fedsim.data.source import Tokenizer
from fedsim.data.spec import DataSpec, InputForm

_INPUTS = ("input_ids", "attention_mask")
_EXAMPLE_LENGTH = 8


@dataclass(frozen=True)
class _Texts:
    texts: Sequence[str]
    labels: Integers
    tokenizer: Tokenizer
    length: int

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        tokenizer = self.tokenizer
        ids = torch.tensor(tokenizer.encode(self.texts[index], self.length) or [tokenizer.padding])
        target = ids if tokenizer.predicts_next else torch.tensor(self.labels[index])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": target}


def tokenized(
    texts: Sequence[str],
    labels: Integers,
    classes: tuple[str, ...],
    tokenizer: Tokenizer,
    length: int,
) -> tuple[DataSpec, LazySamples]:
    if length > tokenizer.longest:
        raise InputError(
            f"data.length: the model takes at most {tokenizer.longest:,} tokens. Lower it."
        )
    shape, predicts_next = (min(length, _EXAMPLE_LENGTH),), tokenizer.predicts_next
    spec = DataSpec(
        kind="structured",
        input_shape=(),
        inputs=tuple(InputForm(name=name, dtype="int64", shape=shape) for name in _INPUTS),
        classes=classes,
        positions=predicts_next,
        next_token=predicts_next,
        target_name="labels" if predicts_next else None,
        target_shape=shape if predicts_next else (),
    )
    collation = Collation(padding={"input_ids": tokenizer.padding})
    reader = Reader(_Texts(texts, labels, tokenizer, length), collation)
    checksum = zlib.crc32("\0".join(texts).encode(errors="replace"), zlib.crc32(labels.data))
    rows, sample_bytes = np.arange(len(texts)), 3 * 8 * length
    return spec, LazySamples(reader, rows, torch.from_numpy(labels), sample_bytes, checksum)
