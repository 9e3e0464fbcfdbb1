"""All that a node is built from."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from torch import Tensor

from fedsim.data.augmentation import Augmentation
from fedsim.data.samples import ClientData, SampleStore
from fedsim.federation.node.kept_state import kept_as_state
from fedsim.federation.stages.base import ClientHalf, Site, Stage, StageTerms
from fedsim.federation.strategy import Strategy
from fedsim.federation.strategy_kinds import sharing_of
from fedsim.training.backends.choice import BackendName
from fedsim.training.model import Model
from fedsim.training.noise import NoiseSource
from fedsim.training.settings import ClientSettings
from fedsim.training.sharing import Sharing


@dataclass(frozen=True)
class NodeSetup:
    model: Model
    examples: SampleStore
    backend: BackendName | Literal["auto"]
    settings: ClientSettings
    strategy: Strategy
    stages: dict[str, Stage]
    """By name, in their order."""
    terms: dict[str, StageTerms]
    """What each stage's server half has said."""
    seed: int
    population: int
    noise: NoiseSource
    evaluates: bool
    data: ClientData
    state_bytes: int
    """The memory for the clients' state."""
    cohort_size: int = 1
    """The most clients that it trains in a round."""
    held_out: dict[str, SampleStore] = field(default_factory=dict)
    """Samples that only this node can evaluate on."""
    augmentation: Augmentation | None = None
    device_folder: Path | None = None
    min_cohort: int = 2
    may_record_samples: bool = True
    refuses_planted_weights: bool = False

    @cached_property
    def sharing(self) -> Sharing:
        return sharing_of(self.strategy, self.model)

    def client_halves(self) -> list[ClientHalf]:
        site = Site(
            layout=self.sharing.shared,
            seed=self.seed,
            population=self.population,
            noise=self.noise,
            evaluates=self.evaluates,
            device_folder=self.device_folder,
            min_cohort=self.min_cohort,
            may_record_samples=self.may_record_samples,
        )
        return [stage.client_half(self.terms[name], site) for name, stage in self.stages.items()]

    def client_state(self) -> dict[str, Tensor]:
        start, buffers = self.sharing.shared.read(self.model.with_loss)
        parts: list[Strategy | ClientHalf] = [self.strategy, *self.client_halves()]
        state = {name: value for part in parts for name, value in part.client_state(start).items()}
        state |= self.strategy.client_buffer_state(buffers.to_vector())
        return state | kept_as_state(self.sharing.initial_kept)
