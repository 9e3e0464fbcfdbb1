"""From texts to token ids."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.storage.text_files import fold, read_text
from fedsim.data.samples import Samples, SampleStore
from fedsim.data.spec import DataSpec

PADDING = 0

_LINE_BREAK = re.compile(r"<br ?/?>")
_PLAIN_WORD = re.compile(r"\w+(?:'\w+)*")
# Vowel signs, viramas and accents belong to the letter before them, as do the joiners within a
# word. Variation selectors and keycaps are marks too, but make emoji.
_MARK = r"[\p{M}--[\p{Variation_Selector}\p{Me}]]"
_LETTERS = rf"[\p{{L}}\p{{N}}_][\p{{L}}\p{{N}}_{_MARK}]*"
_WORD = rf"(?V1){_LETTERS}(?:['\u200c\u200d]{_LETTERS})*"


def words_of(text: str) -> list[str]:
    text = _LINE_BREAK.sub(" ", fold(text)).replace("\u2019", "'")
    return (_PLAIN_WORD if text.isascii() else _word_of_any_script()).findall(text)


@cache
def _word_of_any_script() -> re.Pattern[str]:
    import regex  # `re` has no class of marks

    return cast(re.Pattern[str], regex.compile(_WORD))


def tokens_of(text: str, spec: DataSpec) -> Sequence[str]:
    return text if spec.tokens == "characters" else words_of(text)


def encode(texts: Sequence[Sequence[str]], spec: DataSpec) -> Tensor:
    """The ids of each text's first known words, padded. Unknown words are left out."""
    ids = {word: number for number, word in enumerate(spec.vocabulary)}
    are_words = not any(isinstance(text, str) for text in texts)
    if are_words and all(map(_PLAIN_WORD.fullmatch, spec.vocabulary[1:])):
        # Format 1 cut words at their marks, and its models know only the pieces.
        texts = [words if "".join(words).isascii() else _pieces(words) for words in texts]
    (length,) = spec.input_shape
    tokens = np.full((len(texts), length), PADDING, np.int64)
    for row, words in zip(tokens, texts, strict=True):
        known = [ids[word] for word in words if word in ids][:length]
        row[: len(known)] = known
    return torch.from_numpy(tokens)


def _pieces(words: Sequence[str]) -> list[str]:
    return _PLAIN_WORD.findall(" ".join(words))


def present(tokens: Tensor) -> Tensor:
    """Which tokens are not padding. An empty text keeps its first, so that it has a mean."""
    return (tokens != PADDING) | (torch.arange(tokens.shape[-1], device=tokens.device) == 0)


def read_vocabulary(path: Path) -> tuple[str, ...]:
    """Read a file with a word a line. Blank lines and repeats are skipped."""
    words: dict[str, None] = {"": None}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if len(line.split()) > 1:
            raise InputError(f"{path}, line {number}: '{line}' is not one word. Give one a line.")
        words |= dict.fromkeys(words_of(line))
    if len(words) == 1:
        raise InputError(f"data.vocabulary: {path} holds no words. Give one a line.")
    return tuple(words)


def commonest(counts: dict[str, int], most_words: int) -> tuple[str, ...]:
    """A vocabulary of the words that occur in most texts; those that tie, by the alphabet."""
    return ("", *sorted(counts, key=lambda word: (-counts[word], word))[:most_words])


@dataclass(frozen=True)
class Texts:
    """Texts as lists of words or strings of characters, until the vocabulary is fitted."""

    words: Sequence[Sequence[str]]
    most_words: int
    stop_words: frozenset[str]

    def vocabulary(self, train: SampleStore) -> tuple[str, ...]:
        return commonest(self.counts(train), self.most_words)

    def counts(self, train: SampleStore) -> dict[str, int]:
        """In how many of these texts each word occurs."""
        rows = train.in_memory().inputs.tolist()
        return Counter(word for row in rows for word in set(self.words[row]) - self.stop_words)

    def encode(self, store: SampleStore, spec: DataSpec) -> Samples:
        samples = store.in_memory()
        texts = [self.words[row] for row in samples.inputs.tolist()]
        return Samples(encode(texts, spec), samples.targets)
