"""The attack on a model of token ids: its tokens, their order and the labels."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedsim.core.errors import InputError
from fedsim.data.samples import Samples
from fedsim.federation.stages.recording.store import NO_TOKEN

from ..cases.observation import Observation
from ..client.labels import infer_labels
from .continuations import read_sequences
from .last_tokens import with_last_tokens
from .pursuit import pursue_tokens
from .words import infer_words, order_words, word_table

_SURROGATE_TEXTS = 64
_NO_GRADIENT = (
    "The first layers got no gradient, as in LoRA's very first step, and the attack reads no "
    "others. Attack a later round."
)


@dataclass
class TextReading:
    method: str
    words: Tensor
    padding: Tensor
    """The ids that stand for no word."""
    ordered_words: Tensor | None = None
    """Those of a client's only text."""
    sequences: list[Tensor] | None = None
    labels: Tensor | None = None
    unmodelled: list[str] = field(default_factory=list)

    def words_of(self, tokens: Tensor) -> Tensor:
        return tokens[~torch.isin(tokens, self.padding)]

    def tensors(self) -> dict[str, Tensor]:
        rows = pad_sequence(self.sequences, True, NO_TOKEN) if self.sequences else None
        found = {"words": self.words, "ordered_words": self.ordered_words, "sequences": rows}
        return {name: v for name, v in (found | {"labels": self.labels}).items() if v is not None}


def read_text(
    views: Sequence[Observation], public: Samples | None, generator: torch.Generator
) -> TextReading:
    view, no_token = views[-1], torch.tensor([NO_TOKEN])
    if (table := word_table(view)) is not None:
        words = torch.cat([infer_words(own, table) for own in views]).unique()
        found = TextReading("embedding rows", words, torch.cat([table.padding, no_token]))
        found.ordered_words = order_words(view, table)
    else:
        tokens = pursue_tokens(views, public)
        found = TextReading("first layer's tokens", no_token[:0], no_token)
        if tokens is None:
            found.unmodelled.append(_NO_GRADIENT)
        else:
            found.words = tokens
        if view.settings.optimizer != "sgd" and view.steps > 1:
            found.unmodelled.append("Several steps of Adam are taken as a sum of gradients.")
    if sequences := read_sequences(view, found.words, public, generator):
        found.sequences = with_last_tokens(view, sequences)
        if view.dropout or view.settings.optimizer != "sgd":
            found.unmodelled.append("Dropout and Adam blur the order, so texts may be spliced.")
    if view.space.has_classes and len(words := found.words):
        shape = _SURROGATE_TEXTS, view.space.text_length
        with suppress(InputError):  # the model has no dense head
            texts = words[torch.randint(len(words), shape, generator=generator)]
            found.labels = infer_labels(views, view.space.to_model(texts))
    return found
