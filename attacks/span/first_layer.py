"""The samples themselves, where a dense first layer gives their span."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..optimisation.assignment import nearest
from ..optimisation.search import Guess, Search
from .row_space import RowSpace
from .sparse_vectors import random_starts, sparsify
from .within_span import AffineSpan, match_within

_SMOOTHINGS = 0.3, 0.1, 0.03
_OFF_SPAN = 0.05  # of a grey level. Rounding a wrong image leaves 0.29.
_MOST_CYCLES, _MOST_STALLS = 8, 2
_MOST_SPARSE_SEARCH = 128


class FirstLayer:
    """The span of the vectors [sample, 1], and the images in it that are known to be exact."""

    def __init__(self, search: Search, span: RowSpace) -> None:
        self._search, self._space = search, search.view.space
        shape = self._space.spec.input_shape
        black, white = (
            self._space.to_model(span.basis.new_full((1, *shape), level)).flatten(1)
            for level in (0, 1)
        )
        weights, ones = span.basis[:, :-1], span.basis[:, -1:]
        rows = torch.cat([(weights - ones * black) / (white - black), ones], dim=1)
        self._basis = torch.linalg.qr(rows.T)[0].T
        self.exact = self._basis.new_zeros(0, rows.shape[1] - 1)
        self._find_exact(random_starts(len(rows), search.generator), _SMOOTHINGS[0])

    def reconstruct(self, iterations: int, converge: bool) -> Guess:
        """Match the rest within the span. Each image that this makes exact eases the next cycle."""
        search, count = self._search, len(self._basis)
        blind = search.initial_guess(0)
        span = AffineSpan.of(self._basis, blind.inputs[0].flatten())
        found, loss = blind.inputs.flatten(1), math.inf

        def keep() -> Guess:
            if self._space.is_image:  # only whole grey levels prove a sample
                search.diagnostics["certainly_exact"] = len(self.exact)
                search.diagnostics["sure"] = list(range(len(self.exact)))
            left = 0.0 if len(self.exact) == count else loss
            search.best = Guess(found.view_as(blind.inputs), blind.targets, left)
            return search.best

        found = self._with_exact(found)
        best = keep()
        start, stalls = None, 0
        for _ in range(_MOST_CYCLES if converge else 1):
            if (before := len(self.exact)) == count or stalls == _MOST_STALLS:
                break
            tried, left = match_within(search, span, found[:before], start, iterations)
            for smoothing in _SMOOTHINGS:
                estimates = functional.pad(tried[before:].double(), (0, 1), value=1)
                self._find_exact(estimates @ self._basis.T, smoothing)
            stalls = 0 if len(self.exact) > before else stalls + 1
            if not stalls or left < loss:
                found, loss = self._with_exact(tried), left
                best = keep()
            start = None if stalls else found[len(self.exact) :]  # after a stall, start afresh
        return best

    def _find_exact(self, starts: Tensor, smoothing: float) -> None:
        """An image whose pixels are whole grey levels, and that lies in the span, is a sample."""
        basis, levels = self._basis, self._space.levels
        if not self._space.is_image or len(basis) > _MOST_SPARSE_SEARCH:
            return
        vectors = torch.cat([starts, sparsify(basis[:, :-1], starts, smoothing)]) @ basis
        images = (levels * vectors[:, :-1] / vectors[:, -1:]).round().clamp(0, levels) / levels
        whole = functional.pad(images, (0, 1), value=1)
        off = (whole - whole @ basis.T @ basis).std(dim=1)
        certain = images[(off < _OFF_SPAN / max(levels, 255)) & images.any(dim=1)]
        for image in certain.unique(dim=0):
            is_new = not ((self.exact - image).abs().amax(dim=1) < 2 / levels).any()
            if is_new and len(self.exact) < len(basis):
                self.exact = torch.cat([self.exact, image[None]])

    def _with_exact(self, found: Tensor) -> Tensor:
        """The exact images first, each in place of the estimate that is nearest to it."""
        exact = self.exact.to(found)
        is_left = torch.ones(len(found), dtype=torch.bool)
        is_left[nearest(exact, found)] = False
        return torch.cat([exact, found[is_left]])
