"""A pretrained model's own tokeniser, and the samples that it makes for each task.

Each of those is a pair of the model's input ids, at most `length` of them, and its target.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

import torch
from torch import Tensor

from fedsim.data.samples import IGNORE_INDEX

LanguageTask = Literal["next-token", "masked-tokens", "answer"]

# BERT's recipe: of the chosen tokens, most become the mask, some a random token, and some stay.
_CHOSEN, _MASKED, _RANDOM = 0.15, 0.8, 0.1


@dataclass(frozen=True)
class Tokenizer:
    own: Any
    """That of transformers."""
    longest: int
    task: LanguageTask | None
    """What the model learns from texts, unless that is their labels."""

    @property
    def padding(self) -> int:
        return next(n for n in (self.own.pad_token_id, self.own.eos_token_id, 0) if n is not None)

    @cached_property
    def checksum(self) -> str:
        """Of the tokens with their ids."""
        return f"{zlib.crc32(ascii(sorted(self.own.get_vocab().items())).encode()):08x}"

    def labelled(self, text: str, label: Any, length: int) -> tuple[Tensor, Tensor]:
        return self._encode(text, length), torch.tensor(label)

    def continued(self, text: str, length: int) -> tuple[Tensor, Tensor]:
        """The ids are their own labels, which the model shifts."""
        ids = self._encode(text, length)
        return ids, ids

    def masked(self, text: str, length: int) -> tuple[Tensor, Tensor]:
        """The ids with some hidden, and as labels those that were. It draws from PyTorch."""
        ids = self._encode(text, length)
        is_special = torch.isin(ids, torch.tensor(self.own.all_special_ids))
        draws = torch.rand(len(ids)) + is_special
        is_chosen = draws < _CHOSEN
        is_chosen[draws.argmin()] = True  # so that a short text has a loss too
        fates, others = torch.rand(len(ids)), torch.randint_like(ids, len(self.own))
        hidden = torch.where(fates < _MASKED + _RANDOM, others, ids)
        hidden[fates < _MASKED] = self.own.mask_token_id
        return torch.where(is_chosen, hidden, ids), ids.masked_fill(~is_chosen, IGNORE_INDEX)

    def answered(self, prompt: str, answer: str, length: int) -> tuple[Tensor, Tensor]:
        """The model's input, and labels that score the answer and its end alone."""
        if self.task == "answer":
            labels = self.own(text_target=answer, truncation=True, max_length=length)["input_ids"]
            return self._encode(prompt, length), self._tensor(labels)
        # The two are encoded as one text, since a token may span the place where they meet.
        gap = "" if prompt[-1:].isspace() or answer[:1].isspace() else " "
        alone, whole = self.own([prompt, prompt + gap + answer], verbose=False)["input_ids"]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(alone, whole, strict=False))
        start = len(list(shared))
        asked, said = whole[:start], whole[start:]
        if (end := self.own.eos_token_id) is not None and said[-1:] != [end]:
            said.append(end)
        asked = asked[: max(length // 2, length - len(said))]
        said = said[: length - len(asked)]
        return self._tensor(asked + said), self._tensor([IGNORE_INDEX] * len(asked) + said)

    def tagged(
        self, words: Sequence[str], tags: Sequence[int], length: int
    ) -> tuple[Tensor, Tensor]:
        """The ids, and as labels each word's tag at its first token."""
        # GPT-2's and RoBERTa's tokens show where a word begins by the space before it.
        space = "" if getattr(self.own, "add_prefix_space", True) else " "
        spaced = [space + word for word in words]
        encoded = self.own(spaced, is_split_into_words=True, truncation=True, max_length=length)
        ids, places = self._tensor(encoded["input_ids"]), encoded.word_ids()
        labels = torch.full_like(ids, IGNORE_INDEX)
        for token, (before, word) in enumerate(zip([None, *places], places, strict=False)):
            if word is not None and word != before:
                labels[token] = int(tags[word])
        return ids, labels

    def _encode(self, text: str, length: int) -> Tensor:
        return self._tensor(self.own(text, truncation=True, max_length=length)["input_ids"])

    def _tensor(self, ids: list[int]) -> Tensor:
        return torch.tensor(ids or [self.padding])
