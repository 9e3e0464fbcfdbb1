"""The `[adversary]` section: Byzantine clients, for a robust method to withstand."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from fedsim.core.errors import InputError, abridge
from fedsim.core.options import Options
from fedsim.core.randomness import Integers, choose
from fedsim.data.samples import SampleStore
from fedsim.data.spec import DataSpec
from fedsim.federation.cohort import Descent
from fedsim.federation.plan import Plan
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.stages.base import ClientHalf, ServerHalf, Site, Stage, StageTerms
from fedsim.training.local_training import LocalTraining


class Adversary(Options, Stage):
    """Every client is honest."""

    def controlled(self, population: int, seed: int) -> "ByzantineClients":
        return ByzantineClients(self, np.empty(0, np.int64), seed)

    def server_half(self, plan: Plan, scheduler: Scheduler, evaluator: Evaluator) -> ServerHalf:
        return self.controlled(len(plan.federation.sizes), plan.federation.seed)

    def client_half(self, terms: StageTerms, site: Site) -> ClientHalf:
        return self.controlled(site.population, site.seed)

    def poisoned(
        self, samples: SampleStore, is_theirs: NDArray[np.bool_], spec: DataSpec, seed: int
    ) -> SampleStore:
        """All clients' scaled samples, as the adversary leaves them."""
        return samples

    def test_sets(self, test: SampleStore | None, spec: DataSpec) -> dict[str, SampleStore]:
        """Those that measure its success, made of the scaled test samples."""
        return {}

    def step(self, honest: Tensor, training: LocalTraining) -> Tensor:
        return honest


class Byzantine(Adversary):
    clients: NonNegativeInt | list[NonNegativeInt] = 1
    """How many clients are Byzantine, chosen by the seed; or a list of which."""

    def unused_options(self) -> dict[str, str]:
        others = [name for name in self.option_names() if name != "clients"]
        return {} if self.clients else dict.fromkeys(others, "adversary.clients names no client")

    def controlled(self, population: int, seed: int) -> "ByzantineClients":
        if isinstance(self.clients, int) and self.clients <= population:
            return ByzantineClients(self, choose(self.clients, population, seed, "adversary"), seed)
        if isinstance(self.clients, list) and max(self.clients, default=0) < population:
            return ByzantineClients(self, np.unique(np.array(self.clients, np.int64)), seed)
        raise InputError(
            f"adversary.clients: there are {population:,} clients. Give at most that number, or "
            f"a list of clients from 0 to {population - 1}."
        )


class LabelFlip(Byzantine):
    """Clients that train on class K-1-k for class k, or on negated regression targets."""

    def poisoned(
        self, samples: SampleStore, is_theirs: NDArray[np.bool_], spec: DataSpec, seed: int
    ) -> SampleStore:
        return samples.relabelled(partial(self._flipped, spec=spec), is_theirs)

    def _flipped(self, honest: Tensor, spec: DataSpec) -> Tensor:
        if spec.kind == "objective" or spec.next_token:
            what = "a language model" if spec.next_token else "an analytic objective"
            raise InputError(f'adversary.kind: {what} has no labels. Use "sign-flip".')
        if spec.binary_targets:
            is_one_hot = honest.shape[1] > 1 and bool((honest.sum(dim=1) == 1).all())
            return honest.flip(1) if is_one_hot else 1 - honest
        flipped = len(spec.classes) - 1 - honest if spec.classes else -honest
        return flipped.where(honest != spec.ignore_index, honest) if spec.positions else flipped


class SignFlip(Byzantine):
    """Clients that send their step reversed."""

    scale: PositiveFloat = 1.0
    """The size of the reversed step, in honest steps."""

    def step(self, honest: Tensor, training: LocalTraining) -> Tensor:
        return -self.scale * honest


class Noise(Byzantine):
    """Clients that add Gaussian noise to their step."""

    scale: PositiveFloat = 1.0
    """The noise's deviation in each parameter."""

    def step(self, honest: Tensor, training: LocalTraining) -> Tensor:
        return honest + self.scale * training.normal("adversary")


@dataclass(frozen=True)
class ByzantineClients(ClientHalf, ServerHalf):
    """An adversary, and the clients that it controls in this run."""

    adversary: Adversary
    clients: Integers
    seed: int

    def notes(self) -> dict[str, str]:
        if not len(self.clients):
            return {}
        return {"Byzantine": f"client {abridge(self.clients, limit=10)}"}

    def poison(self, samples: SampleStore, owners: Integers, spec: DataSpec) -> SampleStore:
        if not len(self.clients):
            return samples
        return self.adversary.poisoned(samples, np.isin(owners, self.clients), spec, self.seed)

    def after_descent(self, descent: Descent, result: Tensor) -> Tensor:
        training, start = descent.training, descent.start
        rows = np.flatnonzero(np.isin(training.clients, self.clients))
        if len(rows):
            result[rows] = (start + self.adversary.step(result - start, training))[rows]
        return result
