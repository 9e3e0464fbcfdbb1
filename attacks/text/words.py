"""The tokens that a client's texts held, read off the embedding tables' update."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..cases.observation import Observation
from ..client.layers import forward_with_hook, layers_of
from .word_order import word_at_each_position

_NOISE_DEVIATIONS = 6


@dataclass(frozen=True)
class WordTable:
    place: int
    """Among the trainable parameters."""
    padding: Tensor
    """The ids that stand for no word."""

    def words_of(self, tokens: Tensor) -> Tensor:
        return tokens[~torch.isin(tokens, self.padding)]


def has_word_table(view: Observation) -> bool:
    return view.space.is_text and word_table(view) is not None


def word_table(view: Observation) -> WordTable | None:
    """The embedding table, if it trains and no other layer shares it."""
    space = view.space
    shape = space.spec.input_shape or (space.text_length,)
    tokens = space.to_model(torch.zeros(2, *shape, dtype=torch.int64))
    calls: list[tuple[nn.Module, Tensor]] = []
    forward_with_hook(view, view.start, tokens, lambda *call: calls.append(call))
    tables = [
        m for m, given in calls if isinstance(m, nn.Embedding | nn.EmbeddingBag) and not given.any()
    ]
    users = [p for _, p in view.model.module.named_parameters(remove_duplicate=False)]
    if not tables or sum(parameter is tables[0].weight for parameter in users) > 1:
        return None
    place = next(layer.parts["weight"] for layer in layers_of(view) if layer.module is tables[0])
    padding = {tables[0].padding_idx, 0 if view.space.spec.vocabulary else None} - {None}
    return WordTable(place, torch.tensor(list(padding), dtype=torch.int64))


def infer_words(view: Observation, table: WordTable) -> Tensor:
    return table.words_of(_moved_rows(view, table.place))


def order_words(view: Observation, table: WordTable) -> Tensor | None:
    """The words of a client's only text in order, if the model learns a row for each position."""
    gradients, ids = view.split(view.mean_gradient), _moved_rows(view, table.place)
    if view.samples > 1 or not len(ids):
        return None
    words = gradients[table.place][ids].double()
    candidates = [
        gradient.flatten(0, -2)[_beyond_rounding(view, place)].double()
        for place, gradient in enumerate(gradients)
        if place != table.place and gradient.dim() > 1 and gradient.shape[-1] == words.shape[1]
    ]
    text = word_at_each_position([rows for rows in candidates if len(rows) > 1], words)
    return None if text is None else table.words_of(ids[text[text >= 0]])


def _lengths(view: Observation, flat: Tensor, place: int) -> Tensor:
    lengths: Tensor = view.split(flat)[place].flatten(0, -2).norm(dim=1)
    return lengths


def _rounding(view: Observation, place: int) -> Tensor | float:
    """How far a row may seem to have moved after the known terms were taken off."""
    curvature, offset = view.affine()
    if not curvature and not offset.any():
        return 0.0
    return (
        4 * torch.finfo(view.start.dtype).eps * _lengths(view, view.start, place) / view.settings.lr
    )


def _beyond_rounding(view: Observation, place: int) -> Tensor:
    return _lengths(view, view.mean_gradient, place) > _rounding(view, place)


def _moved_rows(view: Observation, place: int) -> Tensor:
    """Those that moved by more than the known terms, rounding and any noise explain."""
    moved, threshold = _lengths(view, view.mean_gradient, place), _rounding(view, place)
    if view.defence is not None or (view.affine()[0] and not view.settings.is_plain_sgd):
        # Most rows are unused, so the median and the spread around it are those of the noise.
        deviation = 1.48 * (moved - moved.median()).abs().median()
        threshold = threshold + moved.median() + _NOISE_DEVIATIONS * deviation
    return torch.nonzero(moved > threshold)[:, 0]
