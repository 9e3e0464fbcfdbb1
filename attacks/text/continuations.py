"""Whole texts from a decoder that trains in full, after Petrov et al., "DAGER", NeurIPS 2024.

While a dense layer is wider than the client has tokens, the rows of its gradient span its inputs.
In a decoder, a token's input depends only on the text before it. So the texts can be grown one
token at a time: the right continuation is the one whose inputs lie in those spans.

Dropout and Adam blur the spans, so that nothing lies in them exactly. A word therefore counts by
how much better it fits after one prefix than after the others.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional

from fedsim.data.samples import Samples
from fedsim.models.token_inputs import forward_parameters

from ..cases.observation import Observation
from ..client.layers import AttackedLayer, inputs_of
from .pursuit import token_layers, vocabulary_size

_MOST_LAYERS, _MOST_FILLED, _MOST_CANDIDATES = 3, 0.8, 4_000_000
_TYPICAL_TOKENS, _WHITENED, _RIDGE = 3000, 300, 1.0
_LEAST_PREFIXES, _DECOYS = 7, 2
_WEAK, _MOST_WEAK_STEPS = 0.3, 3  # of the evidence of a typical step's best word
_FORK = 0.85  # of the evidence of the text's best word
_RECENT, _SPARE, _ROOTS = 6, 1, 2
_COMMON, _SHARED = 1000, 12


@dataclass(frozen=True)
class _Text:
    ids: tuple[int, ...] = ()
    evidence: tuple[float, ...] = ()

    def followed_by(self, word: int, evidence: float) -> "_Text":
        return _Text((*self.ids, word), (*self.evidence, evidence))

    def has_ended(self, weak: float) -> bool:
        last = self.evidence[-_MOST_WEAK_STEPS:]
        return len(last) == _MOST_WEAK_STEPS and max(last) < weak

    def trimmed(self, weak: float) -> "_Text":
        """Without the weak words at its end."""
        length = int((torch.tensor(self.evidence) - weak).cumsum(dim=0).argmax()) + 1
        return _Text(self.ids[:length], self.evidence[:length])


class _Span:
    """That of one layer's whitened inputs."""

    def __init__(self, view: Observation, layer: AttackedLayer, typical: Tensor) -> None:
        self.layer, rows = layer, typical.flatten(0, 1)
        _, values, self._common = torch.svd_lowrank(rows, min(_WHITENED, *rows.shape))
        variances = values.square() / len(rows) / rows.square().mean()
        self._shrinking = self._common * (1 - (1 + variances / _RIDGE).rsqrt())
        gradient = layer.matrix(view.split(view.mean_gradient))[:, : rows.shape[1]]
        _, values, vectors = torch.linalg.svd(self.whitened(gradient), full_matrices=False)
        rank = min(view.samples * view.space.text_length, int(_MOST_FILLED * len(values)))
        self.basis = vectors[:rank][values[:rank] > 1e-4 * values[0]].T

    def fit_as_first(self, rows: Tensor) -> Tensor:
        """At the first position all words have much in common, which is left out."""
        shared = torch.svd_lowrank(rows, min(_SHARED, len(rows) // 4))[2]
        own = functional.normalize(rows - rows @ shared @ shared.T)
        return torch.square(own @ self.basis).sum(dim=1)

    def whitened(self, rows: Tensor) -> Tensor:
        """Each of length 1."""
        shrunk = rows - rows @ self._shrinking @ self._common.T
        return functional.normalize(shrunk, dim=-1, eps=1e-30)


class _Candidates:
    """One layer's inputs for each prefix and word, less what the words taken so far explain."""

    def __init__(self, span: _Span, inputs: Tensor, earlier: Tensor) -> None:
        self._basis, self._rows = span.basis, span.whitened(inputs)
        self._inside, self._lengths = self._rows @ span.basis, self._rows.square().sum(dim=-1)
        self._explained = span.basis[:, :0]
        self._explain(torch.linalg.qr(earlier.T)[0])

    def fits(self) -> Tensor:
        """-log of the share of what each adds that lies outside the span. A repeat fits nothing."""
        shares = self._inside.square().sum(dim=-1) / self._lengths.clamp(min=1e-3)
        return -torch.log((1 - shares).clamp(min=1e-4))

    def take(self, prefix: int, word: int) -> Tensor:
        row = self._rows[prefix, word].clone()
        new = row - self._explained @ (row @ self._explained)
        if new.norm() > 1e-2:
            self._explain(functional.normalize(new, dim=0)[:, None])
        return row

    def _explain(self, directions: Tensor) -> None:
        shared = self._rows @ directions
        self._inside -= shared @ (directions.T @ self._basis)
        self._lengths -= shared.square().sum(dim=-1)
        self._explained = torch.cat([self._explained, directions], dim=1)


@dataclass
class _Growth:
    view: Observation
    spans: list[_Span]
    words: Tensor
    decoys: Tensor
    """Unrelated texts, whose beginnings show how well a word fits after a wrong prefix."""
    inputs: dict[tuple[int, ...], list[Tensor]] = field(default_factory=dict)
    """Each span's, for the last word of a text."""
    best_of_steps: list[float] = field(default_factory=list)

    @property
    def weak(self) -> float:
        return _WEAK * median(self.best_of_steps or [0.0])

    def beginnings(self) -> list[_Text]:
        """A first word has no prefix to judge it by, so there are some to spare."""
        words = torch.cat([self.words, torch.arange(vocabulary_size(self.view))[:_COMMON]]).unique()
        forward = partial(self.view.model.module, **self.view.space.to_model(words[:, None]))
        inputs = inputs_of([s.layer.module for s in self.spans], forward)
        rows = [span.whitened(own[:, 0]) for span, own in zip(self.spans, inputs, strict=True)]
        fits = torch.stack(list(map(_Span.fit_as_first, self.spans, rows))).sum(dim=0)
        best = fits.topk(min(_ROOTS * self.view.samples, len(words))).indices.tolist()
        for place in best:
            self.inputs[(int(words[place]),)] = [own[place] for own in rows]
        return [_Text((int(words[place]),), (0.0,)) for place in best]

    def step(self, texts: list[_Text]) -> list[_Text]:
        """Each text takes its best word, and forks where another is nearly as good."""
        layers, count = self._after(texts), len(texts)
        fits = _fits(layers)
        usual = fits.median(dim=0).values
        evidence, least = (fits - usual)[:count], torch.full((count, 1), -torch.inf)
        self.best_of_steps.append(float(evidence.max()))
        grown: list[_Text] = []
        fork = _FORK if len(texts[0].ids) > 1 else _FORK / 2  # many texts share their first word
        while (allowed := evidence > least).any() and len(grown) < count + self.view.samples:
            place = int(evidence.where(allowed, -torch.inf).argmax())
            prefix, word = divmod(place, len(self.words))
            own = float(evidence[prefix, word])
            grown.append(self._taken(texts[prefix], layers, prefix, word, own))
            least[prefix] = max(float(least[prefix]), fork * own, self.weak, 1e-6)
            evidence = (_fits(layers) - usual)[:count]
        return grown

    def survivors(self, texts: list[_Text]) -> list[_Text]:
        if len(texts[0].ids) <= 2:
            return texts
        alive = [text for text in texts if not text.has_ended(self.weak)]
        return _most_evident(alive, self.view.samples + _SPARE, _RECENT)

    def _after(self, texts: list[_Text]) -> list[_Candidates]:
        length, own = len(texts[0].ids), torch.tensor([text.ids for text in texts])
        decoys = self.decoys[: max(_DECOYS, _LEAST_PREFIXES - len(own)), :length]
        offered = _inputs_after(self.view, self.spans, torch.cat([own, decoys]), self.words)
        earlier = sorted({text.ids[: n + 1] for text in texts for n in range(length)})
        known = map(torch.stack, zip(*(self.inputs[ids] for ids in earlier), strict=True))
        return list(map(_Candidates, self.spans, offered, known))

    def _taken(
        self, text: _Text, layers: list[_Candidates], prefix: int, word: int, evidence: float
    ) -> _Text:
        longer = text.followed_by(int(self.words[word]), evidence)
        self.inputs[longer.ids] = [layer.take(prefix, word) for layer in layers]
        return longer


def _fits(layers: list[_Candidates]) -> Tensor:
    return torch.stack([layer.fits() for layer in layers]).sum(dim=0)


@torch.no_grad()
def read_sequences(
    view: Observation, words: Tensor, public: Samples | None, generator: torch.Generator
) -> list[Tensor] | None:
    """The client's texts, made of these words, or None if the model does not allow it."""
    length = view.space.text_length
    layers = _telling_layers(view, len(words))
    if not layers or not 0 < view.samples * length * len(words) <= _MOST_CANDIDATES:
        return None
    shape = max(_LEAST_PREFIXES, _TYPICAL_TOKENS // length), length
    typical = words[torch.randint(len(words), shape, generator=generator)]
    if public is not None:
        known = public.inputs[: len(typical)]
        typical[: len(known)] = known.where(known >= 0, typical[: len(known)])
    forward = partial(view.model.with_loss, view.space.to_model(typical), None)
    inputs = inputs_of([layer.module for layer in layers], forward)
    spans = [_Span(view, *pair) for pair in zip(layers, inputs, strict=True)]
    growth = _Growth(view, spans, words, typical)
    seen = texts = growth.beginnings()
    while texts and len(texts[0].ids) < length:
        texts = growth.step(texts)
        seen, texts = seen + texts, growth.survivors(texts)
    found = _most_evident({text.trimmed(growth.weak) for text in seen}, view.samples)
    return [torch.tensor(text.ids) for text in found]


def _telling_layers(view: Observation, words: int) -> list[AttackedLayer]:
    """A decoder's widest ones. The first sees little context, and the last may have no errors."""
    takes_positions = {"position_ids", "attention_mask"} <= {*forward_parameters(view.model.module)}
    if view.space.tokenizer is None or not takes_positions:
        return []
    found, weights = token_layers(view), view.split(view.start)
    if not all(given[0, 0].allclose(given[1, 0], atol=1e-4) for _, given in found):
        return []  # a token sees those after it
    roomy = [pair for pair in found if 2 * min(pair[0].matrix(weights).shape) > words]
    width = max((given.shape[-1] for _, given in roomy), default=0)
    widest = [layer for layer, given in roomy if given.shape[-1] == width]
    return (widest[1:-1] or widest)[:_MOST_LAYERS]


def _most_evident(texts: Iterable[_Text], count: int, recent: float = math.inf) -> list[_Text]:
    """By their `recent` words. A beginning that two texts share counts for the first of them."""
    chosen: list[_Text] = []
    taken: set[tuple[int, ...]] = set()

    def unshared(text: _Text) -> float:
        return sum(
            evidence
            for length, evidence in enumerate(text.evidence, 1)
            if length > len(text.ids) - recent and text.ids[:length] not in taken
        )

    ordered = sorted(texts, key=lambda text: text.ids)
    while ordered and len(chosen) < count and unshared(best := max(ordered, key=unshared)) > 0:
        chosen.append(best)
        taken |= {best.ids[: n + 1] for n in range(len(best.ids))}
    return chosen


def _inputs_after(
    view: Observation, spans: list[_Span], prefixes: Tensor, words: Tensor
) -> list[Tensor]:
    """Each span's layer's inputs, [prefix, word, entry], for each word after each prefix.

    All words share one pass: they take the same position, and each sees the prefix and itself.
    """
    (count, length), size = prefixes.shape, prefixes.shape[1] + len(words)
    sees = torch.eye(size, dtype=torch.bool)
    sees[:, :length] = torch.ones(size, length, dtype=torch.bool).tril()
    mask = torch.zeros(size, size, dtype=view.space.dtype).masked_fill(~sees, -torch.inf)
    forward = partial(
        view.model.module,
        input_ids=torch.cat([prefixes, words.expand(count, -1)], dim=1),
        attention_mask=mask.expand(count, 1, -1, -1),
        position_ids=torch.arange(size).clamp(max=length).expand(count, -1),
    )
    return [own[:, length:] for own in inputs_of([span.layer.module for span in spans], forward)]
