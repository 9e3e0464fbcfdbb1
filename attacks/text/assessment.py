"""What was read of a client's texts, scored beside a guess from public texts."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedsim.data.samples import Samples

from ..assessment.blind import blind_labels
from ..assessment.scoring import label_accuracy
from ..cases.case import Case
from ..reporting.findings import label_findings
from ..reporting.threat import counted
from ..results import Assessment, AttackResult, add
from .attack import TextReading


def describe_text(case: Case, found: TextReading, result: AttackResult) -> None:
    space = case.view.space
    result["words"] = found.words.tolist()
    if found.ordered_words is not None:
        result["ordered_words"] = found.ordered_words.tolist()
    if found.sequences:
        result["sequences"] = [ids.tolist() for ids in found.sequences]
    if space.tokenizer is not None or space.spec.vocabulary:
        result["text"] = [space.as_text([token]) for token in result["words"]]
        if "ordered_words" in result:
            result["ordered_text"] = space.as_text(result["ordered_words"])
        if "sequences" in result:
            result["texts"] = [space.as_text(ids) for ids in result["sequences"]]
    if case.truth is not None:
        add(result, _assess(case, found, case.truth))


def text_findings(case: Case, result: AttackResult) -> list[str]:
    noun = "word" if case.view.space.tokenizer is None else "token"
    texts, words = counted(case.view.samples, "text"), counted(len(result["words"]), noun)
    first = f"From {case.source}, the attack read {words} of {texts}"
    if case.truth is None:
        return [f"{first}. Without the truth, nothing was scored."]
    sentences = [
        f"{first}: {result['word_recall']:.0%} of those used, with a precision of "
        f"{result['word_precision']:.0%}."
    ]
    if "word_recall" in (blind := result["blind_scores"]):
        sentences.append(f"As many frequent {noun}s would give {blind['word_recall']:.0%} of them.")
    if "rouge_1" in result:
        scores = "a ROUGE-1 of {rouge_1:.2f} and a ROUGE-2 of {rouge_2:.2f}"
        sentences.append(f"Put in order, they have {scores.format_map(result)}.")
        if "rouge_1" in blind:
            sentences.append(f"Unrelated texts have {scores.format_map(blind)}.")
    elif "word_order" in result:
        sentences.append(f"It put the right {noun} at {result['word_order']:.0%} of the positions.")
    else:
        sentences.append(
            "Their order was not recovered. That takes one text under SGD with learnt positions, "
            "or a few texts and a decoder that trains in full."
        )
    return sentences + label_findings(result)


def rouge(found: Sequence[Sequence[int]], truth: Sequence[Sequence[int]]) -> dict[str, float]:
    """The mean F-scores on tokens and on pairs of them, after pairing the texts optimally."""
    from scipy.optimize import linear_sum_assignment

    scores = np.array([[[_f_score(a, b, n) for a in found] for b in truth] for n in (1, 2)])
    rows, columns = linear_sum_assignment(scores.sum(axis=0), maximize=True)
    totals = scores[:, rows, columns].sum(axis=1) / len(truth)
    return {"rouge_1": float(totals[0]), "rouge_2": float(totals[1])}


def _f_score(found: Sequence[int], true: Sequence[int], n: int) -> float:
    ours, theirs = (
        Counter(tuple(ids[start : start + n]) for start in range(len(ids) - n + 1))
        for ids in (found, true)
    )
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def _assess(case: Case, found: TextReading, truth: Samples) -> Assessment:
    scores, blind = _score(found, truth.inputs), {}
    if case.public is not None:
        blind = _score(_from_public_texts(case.public.inputs, found), truth.inputs)
    if found.labels is not None:
        scores["label_accuracy"] = label_accuracy(found.labels, truth.targets)
        blind["label_accuracy"] = label_accuracy(blind_labels(case), truth.targets)
    result = cast(Assessment, scores)
    result["blind_scores"], result["blind_guess_name"] = blind, "frequent words"
    return result


def _from_public_texts(texts: Tensor, like: TextReading) -> TextReading:
    """The words that most texts have; as an order, the commonest word, or unrelated texts."""
    each = [like.words_of(text) for text in texts]
    ids, counts = torch.cat([text.unique() for text in each]).unique(return_counts=True)
    frequent = ids[counts.argsort(descending=True, stable=True)[: len(like.words)]]
    guess = TextReading("blind", frequent, like.padding)
    if like.ordered_words is not None:
        guess.ordered_words = torch.cat(each).mode().values.expand(texts[0].numel())
    if like.sequences:
        guess.sequences = each[: len(like.sequences)]
    return guess


def _score(found: TextReading, texts: Tensor) -> dict[str, float]:
    used = found.words_of(texts)
    words, distinct = found.words, used.unique()
    right = int(torch.isin(words, distinct).sum())
    scores = {
        "word_precision": right / max(len(words), 1),
        "word_recall": right / max(len(distinct), 1),
    }
    if found.ordered_words is not None:
        pairs = zip(found.ordered_words.tolist(), used.tolist(), strict=False)
        scores["word_order"] = sum(a == b for a, b in pairs) / max(len(used), 1)
    if found.sequences:
        true = [found.words_of(text).tolist() for text in texts]
        scores |= rouge([ids.tolist() for ids in found.sequences], true)
    return scores
