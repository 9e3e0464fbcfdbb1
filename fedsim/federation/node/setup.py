"""All that a node is built from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from torch import Tensor

from fedsim.core.storage.formats import FORMAT
from fedsim.data.augmentation import Augmentation
from fedsim.data.samples import ClientData, SampleStore
from fedsim.federation.node.kept_state import kept_as_state
from fedsim.federation.stages.base import Stage
from fedsim.federation.strategy import Strategy
from fedsim.federation.strategy_kinds import sharing_of
from fedsim.training.backends.choice import BackendName
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
from fedsim.training.sharing import Sharing


@dataclass(frozen=True)
class NodeSetup:
    model: Model
    examples: SampleStore
    backend: BackendName | Literal["auto"]
    settings: ClientSettings
    strategy: Strategy
    stages: tuple[Stage, ...]
    seed: int
    data: ClientData
    state_bytes: int
    """The memory for the clients' state."""
    held_out: dict[str, SampleStore] = field(default_factory=dict)
    """Samples that only this node can evaluate on."""
    format: int = FORMAT
    """That of the run's folder, which decides how the generators are seeded."""
    augmentation: Augmentation | None = None

    @cached_property
    def sharing(self) -> Sharing:
        return sharing_of(self.strategy, self.model)

    def client_state(self) -> dict[str, Tensor]:
        start, buffers = self.sharing.shared.read(self.model.with_loss)
        parts: list[Strategy | Stage] = [self.strategy, *self.stages]
        state = {name: value for part in parts for name, value in part.client_state(start).items()}
        state |= self.strategy.client_buffer_state(buffers.to_vector())
        return state | kept_as_state(self.sharing.initial_kept)
