"""The lying server's side of the rounds: where it aims its traps, and what it believes of them."""

import torch
from torch import Tensor

from fedsim import Aggregate, Cohort, Replies, Server, Strategy, Update
from fedsim.data.samples import Samples

from ..cases.observation import Observation
from ..client.labels import apportion
from .traps import Traps

_CANDIDATES_A_UNIT = 8
_RIDGE, _NUMBERS_WEIGHT, _MARGIN = 0.1, 0.25, 0.01
_NEARLY_WHOLE, _SAME = 0.005, 0.02  # in deviations


class LyingServer:
    """It aims at public samples, and away from the samples that it has already read."""

    def __init__(
        self, view: Observation, public: Samples, cohort_samples: int, rounds: int, seed: int
    ) -> None:
        self._view, self._seed = view, seed
        self.traps = Traps(view, public)
        self._public = self.traps.features(public.inputs)
        self.sees_inputs = self._public.equal(view.space.to_model(public.inputs).flatten(1))
        self._public_above = max(1, round(len(public) / cohort_samples))
        self._classes = _interleaved(apportion(public.targets.bincount().sqrt(), rounds))
        self.models: dict[int, Tensor] = {}
        self._readings: dict[int, Tensor] = {}

    def strategy(self) -> Strategy:
        liar = self

        class Planting(Strategy):
            """To its clients this is federated averaging."""

            def train(self, cohort: Cohort, z: Tensor) -> Update:
                return Update(send={"delta": cohort.descend(z).sub_(z)})

            def aggregate(self, server: Server, replies: Replies) -> Aggregate:
                liar.read(server.round, server.model, replies.mean("delta"))
                return Aggregate(model=liar.plant(server.round + 1).double())

        return Planting()

    def plant(self, round: int) -> Tensor:
        generator = torch.Generator().manual_seed(self._seed * 10**6 + round)
        halfspaces = self._halfspaces(self.claims(before=round)[0], generator)
        visible_class = self._classes[(round - 1) % len(self._classes)]
        self.models[round] = self.traps.planted(halfspaces, visible_class)
        return self.models[round]

    def read(self, round: int, model: Tensor, update: Tensor) -> None:
        found = self.traps.read(model.to(self._public), update)
        self._readings[round] = found[self._look_single(found)]

    def claims(self, before: float = torch.inf) -> tuple[Tensor, Tensor]:
        """The distinct features that it has read, and the round of each."""
        found = self._public[:0]
        rounds: list[int] = []
        limit = _SAME * self._public.std(dim=0).mean()
        for round, own in sorted(self._readings.items()):
            if round < before and len(own):
                is_new = ~(torch.cdist(own, found, p=torch.inf) < limit).any(dim=1)
                is_new &= ~(torch.cdist(own, own, p=torch.inf) < limit).tril(-1).any(dim=1)
                found = torch.cat([found, own[is_new]])
                rounds += [round] * int(is_new.sum())
        return found, torch.tensor(rounds, dtype=torch.int64)

    def _halfspaces(self, known: Tensor, generator: torch.Generator) -> Tensor:
        public, above = self._public, min(self._public_above, len(self._public) - 1)
        directions = self._directions(_CANDIDATES_A_UNIT * self.traps.units, generator)
        directions = directions / (public @ directions.T).std(dim=0).clamp(min=1e-12)[:, None]
        highest = (public @ directions.T).topk(above + 1, dim=0).values
        thresholds = highest[-2:].mean(dim=0)
        if len(known):
            thresholds = thresholds.maximum((known @ directions.T).amax(dim=0) + _MARGIN)
        # Where a known sample pushes the threshold up, less is left beyond it.
        room = (highest[0] - thresholds).clamp(max=0)
        chosen = room.argsort(descending=True, stable=True)[: self.traps.units]
        return torch.cat([directions, -thresholds[:, None]], dim=1)[chosen]

    def _directions(self, count: int, generator: torch.Generator) -> Tensor:
        """Each points at a public sample. Random directions would catch only outliers."""
        public, spec = self._public, self._view.space.spec
        aims = public[torch.randint(len(public), (count,), generator=generator)]
        noise = torch.randn(aims.shape, generator=generator, dtype=aims.dtype)
        if self.sees_inputs and spec.indicators:  # its categories, and the edge of their numbers
            is_number = torch.arange(aims.shape[1]) < aims.shape[1] - spec.indicators
            return torch.where(
                is_number, _NUMBERS_WEIGHT * noise / public.std(dim=0).clamp(min=1e-6), aims
            )
        spread = public.T.cov().view(aims.shape[1], -1)
        ridged = spread + _RIDGE * spread.diag().mean() * torch.eye(len(spread))
        jittered = aims - public.mean(dim=0) + _RIDGE * noise * public.std(dim=0)
        directions: Tensor = torch.linalg.solve(ridged, jittered.T).T
        return directions

    def _look_single(self, found: Tensor) -> Tensor:
        """A mean of several samples is not whole where every public sample is."""
        if not self.sees_inputs:
            return found.isfinite().all(dim=1)
        own, public = (self._in_stored_units(part) for part in (found, self._public))
        is_whole = ((public - public.round()).abs() < 1e-2).all(dim=0)
        limits = (_NEARLY_WHOLE * public.std(dim=0).clamp(min=1)).clamp(max=0.2)
        return ((own - own.round()).abs() < limits)[:, is_whole].all(dim=1)

    def _in_stored_units(self, features: Tensor) -> Tensor:
        spec = self._view.space.spec
        return spec.input_scaling.undo(features.view(-1, *spec.input_shape)).flatten(1)


def _interleaved(counts: Tensor) -> list[int]:
    """Each class so many times, spread evenly."""
    turns = [((n + 0.5) / c, k) for k, c in enumerate(counts.tolist()) for n in range(c)]
    return [label for _, label in sorted(turns)]
