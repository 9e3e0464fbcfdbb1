"""Which word stood where. Under SGD a word's row moves by the sum of its positions' rows."""

import torch
from torch import Tensor
from torch.nn import functional

from ..optimisation.whitening import Whitener

_RIDGE = 1e-4
_SAME_ROW = 0.05  # the distance between two whitened rows of length 1
_NEARLY_WHOLE = 0.2


def word_at_each_position(tables: list[Tensor], words: Tensor) -> Tensor | None:
    """For each row of the table that is that of the positions, a row of `words`; -1 for padding.

    A word whose positions moved alike, as a single one does, matches them outright. The others are
    shared out by bounded least squares. None if no table matches.
    """
    matches = [_matched_outright(table, words) for table in tables]
    if not (matches := [match for match in matches if (match[0] >= 0).any()]):
        return None
    text, positions, words = max(matches, key=lambda match: int((match[0] >= 0).sum()))
    single = text >= 0
    explained = torch.zeros_like(words).index_add(0, text[single], positions[single])
    scale = (words.norm(dim=1) / explained.norm(dim=1))[text[single]].median()
    left = words / scale - explained
    repeated = (
        (left.norm(dim=1) > _NEARLY_WHOLE * positions.norm(dim=1).min()).nonzero()[:, 0].tolist()
    )
    while repeated and len(free := (text < 0).nonzero()[:, 0]):
        shares = torch.stack([_shares(positions[free], left[word]) for word in repeated])
        is_clear = (shares - shares.round().clamp(max=1)).abs().amax(dim=1) < _NEARLY_WHOLE
        if not is_clear.any():
            text[free] = torch.tensor(repeated)[shares.argmax(dim=0)]
            break
        # Each word that is settled leaves fewer positions for the rest.
        for row in is_clear.nonzero()[:, 0].tolist():
            text[free[shares[row] > 0.5]] = repeated[row]
        repeated = [word for word, done in zip(repeated, is_clear, strict=True) if not done]
    return text


def _matched_outright(positions: Tensor, words: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each position's word or -1, and both sets of rows whitened, as they are nearly parallel."""
    whiten = Whitener(positions, _RIDGE)
    positions, words = whiten(positions), whiten(words)
    least, word = torch.cdist(functional.normalize(positions), functional.normalize(words)).min(
        dim=1
    )
    return word.where(least < _SAME_ROW, -1), positions, words


def _shares(positions: Tensor, word: Tensor) -> Tensor:
    from scipy.optimize import lsq_linear

    return torch.from_numpy(lsq_linear(positions.T.numpy(), word.numpy(), (0, 1), "bvls").x)
