"""The tokens of a client's texts, from the first dense layers that train, such as LoRA's factors A.

Such a layer's input depends on one token and its position. So each row of its gradient is a sparse
sum over the vocabulary, and all rows have the same support. Simultaneous orthogonal matching
pursuit finds that support, however low the rank.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.data.samples import Samples
from fedsim.training.settings import ADAM_EPSILON

from ..cases.case import UnattackableError
from ..cases.observation import Observation
from ..client.dropout import switched_on
from ..client.layers import AttackedLayer, forward_with_hook, input_hooks, inputs_of, layers_of

_AT_ONCE, _MOST_SHARE = 4, 0.7
_TYPICAL_TOKENS, _BLOCK_TOKENS = 8192, 4096
_DROPOUT_WEIGHT, _RIDGE = 5, 0.05
_UNSEEN = 0.2  # the count of a token that no public text has, on average


def pursue_tokens(views: Sequence[Observation], public: Samples | None) -> Tensor | None:
    """None if the first layers got no gradient."""
    view = views[-1]
    layers = _first_layers(view)
    rows = [_gradient_rows(own, layer) for own in views for layer in layers if _learnt(own, layer)]
    if not rows:
        return None
    atoms = _inputs_for(view, layers[0], torch.arange(vocabulary_size(view)))
    shares = _shares_of_texts(len(atoms), public)
    whiten = _whitening(view, layers[0], atoms, shares)
    gradients = torch.cat([own[:, : len(whiten)] / own.norm() for own in rows]) @ whiten
    most = min(view.samples * view.space.text_length, whiten.shape[1] // 2)
    found = _pursue(gradients, functional.normalize(atoms @ whiten), shares.log(), most)
    return found.sort().values


def token_layers(view: Observation) -> list[tuple[AttackedLayer, Tensor]]:
    """The dense layers that train and take a vector for each token, in the order of their calls.

    With each come its inputs for two texts of four tokens, which share the first and the last.
    """
    dense = {layer.module: layer for layer in layers_of(view) if layer.is_product}
    length = min(4, view.space.text_length)
    texts = torch.zeros(2, view.space.text_length, dtype=torch.int64)
    calls: dict[nn.Module, Tensor] = {}
    texts[1, 1 : length - 1] = 1
    forward_with_hook(view, view.start, view.space.to_model(texts), calls.__setitem__)
    return [
        (dense[module], given[:, :length])
        for module, given in calls.items()
        if module in dense and given.shape[:-1] == texts.shape
    ]


def _first_layers(view: Observation) -> list[AttackedLayer]:
    found = token_layers(view)
    if not found or not (first := found[0][1])[0, -1].allclose(first[1, -1], atol=1e-5):
        raise UnattackableError(
            "Tokens are read from an embedding table that trains and is not shared, or from the "
            "dense layers or adapters that follow it, and this model trains neither. Test it with "
            "`fedsim membership`."
        )
    return [layer for layer, given in found if given.equal(first)]


@torch.no_grad()
def vocabulary_size(view: Observation) -> int:
    """That of the table which looks the tokens up. One of positions may be larger."""
    tables = [part for part in view.model.module.modules() if isinstance(part, nn.Embedding)]
    texts = torch.ones(2, view.space.text_length, dtype=torch.int64)
    calls: dict[nn.Module, Tensor] = {}
    with input_hooks(tables, calls.__setitem__):
        view.model.with_loss(view.space.to_model(texts), None)
    return next(t.num_embeddings for t in tables if t in calls and (calls[t] == 1).all())


@torch.no_grad()
def _inputs_for(view: Observation, layer: AttackedLayer, tokens: Tensor) -> Tensor:
    """The layer's input for each token. They are laid out as texts, and so take all positions."""
    length, model = view.space.text_length, view.model
    texts = functional.pad(tokens, (0, -len(tokens) % length)).view(-1, length)
    blocks = [
        inputs_of([layer.module], partial(model.with_loss, view.space.to_model(block), None))[0]
        for block in texts.split(max(1, _BLOCK_TOKENS // length))
    ]
    return torch.cat(blocks).flatten(0, 1)[: len(tokens)]


def _shares_of_texts(size: int, public: Samples | None) -> Tensor:
    """The chance that a text has each token. Tokenisers number the frequent ones first."""
    by_rank = (100 + torch.arange(size)) ** -0.5
    counts = _UNSEEN * by_rank / by_rank.mean()
    texts = [] if public is None else [text[text >= 0].unique() for text in public.inputs]
    if texts:
        counts = counts + torch.cat(texts).bincount(minlength=size)
    return (counts / max(len(texts), 2000)).clamp(max=1)


def _whitening(view: Observation, layer: AttackedLayer, atoms: Tensor, shares: Tensor) -> Tensor:
    """It removes what the position adds, and evens out the typical tokens and dropout's noise."""
    length, width = view.space.text_length, atoms.shape[1]
    everywhere = _inputs_for(view, layer, shares.argsort()[:2].repeat_interleave(length))
    _, values, vectors = torch.linalg.svd(everywhere)
    kept = vectors[min(int((values > 1e-4 * values[0]).sum()), width // 4) :].T
    typical = torch.multinomial(shares.sqrt(), _TYPICAL_TOKENS, replacement=True)
    plain = _inputs_for(view, layer, typical)
    with switched_on(view.model.module, view.dropout):
        noise = _inputs_for(view, layer, typical) - plain
    dropped = noise.square().mean(dim=0) * _DROPOUT_WEIGHT
    spread = (plain @ kept).T @ (plain @ kept) / len(plain) + (kept.T * dropped) @ kept
    values, vectors = torch.linalg.eigh(spread)
    whiten: Tensor = kept @ vectors / (values + _RIDGE * values.mean()).sqrt()
    return whiten


def _learnt(view: Observation, layer: AttackedLayer) -> bool:
    """Whether it moved by more than weight decay and rounding explain."""
    moved, weights = (layer.matrix(view.split(flat)) for flat in (view.mean_gradient, view.start))
    rate = view.settings.lr * view.clipping_factor
    return bool(moved.norm() * rate > torch.finfo(moved.dtype).eps * weights.norm())


def _gradient_rows(view: Observation, layer: AttackedLayer) -> Tensor:
    """One step of Adam is g / (|g| + epsilon), which can be undone while g is not much larger."""
    rows = layer.matrix(view.split(view.mean_gradient))
    if not view.is_one_adam_step:
        return rows
    weights = layer.matrix(view.split(view.start))
    rate = view.settings.lr * view.clipping_factor
    resolution = torch.finfo(rows.dtype).eps * weights.abs().mean() / rate
    resolution = resolution.maximum(rows.abs().max() - 1)  # only noise goes past 1
    if (short := 1 - rows.abs()).median() < 2 * resolution:
        return rows
    return ADAM_EPSILON * rows / short.clamp(min=resolution)


def _pursue(gradients: Tensor, atoms: Tensor, log_prior: Tensor, most_channels: int) -> Tensor:
    """Take the tokens whose likelihood ratio outweighs their prior, a few at a time."""
    _, values, rows = torch.linalg.svd(gradients, full_matrices=False)
    left = rows[values > 1e-3 * values[0]][:most_channels].T  # channels of equal weight
    (width, channels), found = left.shape, torch.zeros(0, dtype=torch.int64)
    basis, overlaps, lengths = left.new_zeros(width, 0), atoms @ left, atoms.new_ones(len(atoms))
    while len(found) < _MOST_SHARE * width and left.square().sum() > 1e-6 * channels > 0:
        noise = left.T @ left + 1e-6 * torch.eye(channels)
        root = torch.linalg.cholesky(noise / (width - len(found)))
        energy = torch.linalg.solve_triangular(root.T, overlaps, upper=True, left=False).square()
        ratios = energy.sum(dim=1) / lengths.clamp(min=0.02) / channels
        # The log likelihood ratio, with the token's own variance fitted.
        scores = channels / 2 * (ratios - 1 - ratios.clamp(min=1).log()) + log_prior
        scores[found] = -torch.inf
        best = scores.topk(_AT_ONCE)
        if not len(new := best.indices[best.values > 0]):
            break
        found = torch.cat([found, new])
        added = torch.linalg.qr(atoms[new].T - basis @ (basis.T @ atoms[new].T))[0]
        shared, removed = atoms @ added, added.T @ left
        basis, left = torch.cat([basis, added], dim=1), left - added @ removed
        overlaps.addmm_(shared, removed, alpha=-1)
        lengths -= shared.square().sum(dim=1)
    return found
