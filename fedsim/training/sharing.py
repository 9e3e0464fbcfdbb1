"""A model divided three ways: what travels, what each client keeps, and what stays as it began.

Strategies, stages and messages see only the shared vector. Back ends see the whole one.
"""

from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.training.layout import Buffers, Layout
from fedsim.training.model import Model
from fedsim.training.objective import Pull, Terms

_SHARED, _KEPT, _FROZEN = range(3)


class Kept(NamedTuple):
    """The values that stay on the clients: a row for each, or one vector for all."""

    parameters: Tensor
    buffers: Buffers


class Sharing:
    def __init__(
        self, model: Model, kept: Collection[str] = (), frozen: Collection[str] = ()
    ) -> None:
        """`kept` names parameters and buffers. `frozen` parameters keep their present values."""
        self.whole = whole = model.layout
        self.frozen = frozenset(frozen) & frozenset(whole.parameters.names)
        everything = frozenset(whole.parameters.names + whole.buffer_names)
        self.shared = whole.select(everything - self.frozen - frozenset(kept))
        self.kept = whole.select(frozenset(kept) - self.frozen)
        self.keeps = bool(self.kept.parameters.names or self.kept.buffer_names)
        self.is_whole = not (self.keeps or self.frozen)
        self._shares_all_parameters = self.shared.parameters.size == whole.parameters.size
        self.initial_kept = Kept(*self.kept.read(model.with_loss))
        self._frozen_values, _ = whole.select(self.frozen).read(model.with_loss)
        owners = [
            (_FROZEN if name in self.frozen else _KEPT if name in kept else _SHARED, shape.numel())
            for name, shape in zip(whole.parameters.names, whole.parameters.shapes, strict=True)
        ]
        runs = [(o, sum(n for _, n in run)) for o, run in groupby(owners, lambda pair: pair[0])]
        self._owners, self._lengths = [owner for owner, _ in runs], [length for _, length in runs]

    def whole_parameters(self, shared: Tensor, kept: Tensor | None = None) -> Tensor:
        """Leading axes broadcast. Without `kept`, its initial values stand in."""
        if self._shares_all_parameters:
            return shared
        kept = self.initial_kept.parameters if kept is None else kept
        return self._joined(shared, kept, self._frozen_values)

    def shared_parameters(self, whole: Tensor) -> Tensor:
        """A view where the shared parameters lie side by side."""
        return whole if self._shares_all_parameters else self._picked(whole, _SHARED)

    def kept_parameters(self, whole: Tensor) -> Tensor:
        return self._picked(whole, _KEPT).clone()

    def whole_buffers(self, shared: Buffers, kept: Buffers, clients: int) -> list[Tensor]:
        """A copy of each buffer, with a row for each client."""
        named: dict[str, Tensor] = {}
        for layout, buffers in ((self.shared, shared), (self.kept, kept)):
            named |= zip(layout.buffer_names, layout.stack_buffers(buffers, clients), strict=True)
        return [named[name] for name in self.whole.buffer_names]

    def buffers_of(self, layout: Layout, whole: list[Tensor], clients: int) -> Buffers:
        """The shared or the kept ones, a row for each client."""
        named = dict(zip(self.whole.buffer_names, whole, strict=True))
        return layout.join_buffers([named[name] for name in layout.buffer_names], (clients,))

    def whole_model(self, shared: Tensor, buffers: Buffers) -> tuple[Tensor, Buffers]:
        """The server's model, with initial values in place of what the clients keep."""
        if self.is_whole:
            return shared, buffers
        rows = self.whole_buffers(buffers, self.initial_kept.buffers, 1)
        return self.whole_parameters(shared), self.whole.join_buffers([row[0] for row in rows])

    def whole_terms(self, terms: Terms) -> Terms:
        """Terms in the shared parameters, as terms in all of them."""
        if self._shares_all_parameters:
            return terms
        pull, penalty = terms.pull, terms.penalty
        linear = None if terms.linear is None else self._padded(terms.linear)
        # A pull has one strength for the whole vector, and must leave the kept parameters alone.
        as_penalty = pull if self.kept.parameters.size else None
        pull = (
            None if pull is None or as_penalty else Pull(self._padded(pull.toward), pull.strength)
        )

        def on_shared(whole: Tensor) -> Tensor:
            u = self.shared_parameters(whole)
            total = u.new_zeros(len(u)) if penalty is None else penalty(u).reshape(-1)
            if as_penalty is None:
                return total
            strength = torch.as_tensor(as_penalty.strength, dtype=u.dtype, device=u.device)
            return total + strength.reshape(-1) / 2 * (u - as_penalty.toward).square().sum(dim=1)

        return Terms(pull, linear, on_shared if penalty or as_penalty else None)

    def _padded(self, shared: Tensor) -> Tensor:
        others = self.initial_kept.parameters, self._frozen_values
        return self._joined(shared, *map(torch.zeros_like, others))

    def _joined(self, *vectors: Tensor) -> Tensor:
        leading = max((vector.shape[:-1] for vector in vectors), key=len)
        pieces = []
        for owner, vector in enumerate(vectors):
            lengths = [n for o, n in zip(self._owners, self._lengths, strict=True) if o == owner]
            pieces.append(iter(vector.to(vectors[0]).split(lengths, dim=-1) if lengths else ()))
        return torch.cat([next(pieces[o]).expand(*leading, -1) for o in self._owners], dim=-1)

    def _picked(self, whole: Tensor, owner: int) -> Tensor:
        pieces = zip(self._owners, whole.split(self._lengths, dim=-1), strict=True)
        own = [piece for found, piece in pieces if found == owner] or [whole[..., :0]]
        return own[0] if len(own) == 1 else torch.cat(own, dim=-1)
