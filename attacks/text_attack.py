"""The attack on a model of token ids: its words, their order and the labels, with their scores."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.samples import Samples

from .assessment import label_findings
from .blind import blind_labels
from .cases import Case
from .labels import infer_labels
from .scoring import label_accuracy
from .threat import counted
from .words import WordTable, infer_words, order_words, word_table

_SURROGATE_TEXTS = 64


def read_text(case: Case, generator: torch.Generator) -> dict[str, Tensor]:
    """`words`, and where they can be had, `ordered_words` and `labels`."""
    view, table = case.view, word_table(case.view)
    found = {"words": infer_words(view, table)}
    if (ordered := order_words(view, table)) is not None:
        found["ordered_words"] = ordered
    if view.space.spec.classes and len(words := found["words"]):
        shape = _SURROGATE_TEXTS, *view.space.spec.input_shape
        with suppress(InputError):  # the model has no dense head
            texts = words[torch.randint(len(words), shape, generator=generator)]
            found["labels"] = infer_labels(view, texts)
    return found


def describe_text(case: Case, found: dict[str, Tensor]) -> dict[str, Any]:
    result: dict[str, Any] = {name: ids.tolist() for name, ids in found.items() if name != "labels"}
    if vocabulary := case.view.space.spec.vocabulary:
        result["text"] = [vocabulary[token] for token in result["words"]]
        if "ordered_words" in found:
            result["ordered_text"] = " ".join(vocabulary[n] for n in result["ordered_words"])
    return result if case.truth is None else result | _assess(case, found, case.truth)


def text_findings(case: Case, result: dict[str, Any]) -> list[str]:
    texts = counted(case.view.samples, "text")
    first = (
        f"From {case.source}, the attack read {counted(len(result['words']), 'word')} of {texts}"
    )
    if case.truth is None:
        return [f"{first}. Without the truth, nothing was scored."]
    sentences = [
        f"{first}: {result['word_recall']:.0%} of those used, with a precision of "
        f"{result['word_precision']:.0%}."
    ]
    if "word_recall" in (blind := result["blind_scores"]):
        sentences.append(f"As many frequent words would give {blind['word_recall']:.0%} of them.")
    if "word_order" in result:
        sentences.append(f"It put the right word at {result['word_order']:.0%} of the positions.")
    else:
        sentences.append(
            "Their order was not recovered: that takes one text, learnt positions and plain SGD."
        )
    return sentences + label_findings(result)


def _assess(case: Case, found: dict[str, Tensor], truth: Samples) -> dict[str, Any]:
    table = word_table(case.view)
    used = table.words_of(truth.inputs)
    scores, blind = _score(found, used), {}
    if case.reference is not None:
        blind = _score(_frequent_words(case.reference.samples.inputs, table, found), used)
    if "labels" in found:
        scores["label_accuracy"] = label_accuracy(found["labels"], truth.targets)
        blind["label_accuracy"] = label_accuracy(blind_labels(case), truth.targets)
    return scores | {"blind_scores": blind, "blind_guess_name": "frequent words"}


def _frequent_words(texts: Tensor, table: WordTable, like: dict[str, Tensor]) -> dict[str, Tensor]:
    """The words that most texts have; and as an order, the commonest word at every position."""
    in_texts = torch.cat([table.words_of(text).unique() for text in texts])
    ids, counts = in_texts.unique(return_counts=True)
    guess = {"words": ids[counts.argsort(descending=True, stable=True)[: len(like["words"])]]}
    if "ordered_words" in like:
        guess["ordered_words"] = table.words_of(texts).mode().values.expand(texts[0].numel())
    return guess


def _score(found: dict[str, Tensor], used: Tensor) -> dict[str, float]:
    words, distinct = found["words"], used.unique()
    right = int(torch.isin(words, distinct).sum())
    scores = {
        "word_precision": right / max(len(words), 1),
        "word_recall": right / max(len(distinct), 1),
    }
    if "ordered_words" in found:
        pairs = zip(found["ordered_words"].tolist(), used.tolist(), strict=False)
        scores["word_order"] = sum(a == b for a, b in pairs) / max(len(used), 1)
    return scores
