"""All that the server carries from one round to the next."""

from dataclasses import dataclass

from torch import Tensor

from fedsim.federation.messages import OWN_BUFFERS
from fedsim.training.layout import Buffers


@dataclass(frozen=True)
class ServerState:
    round: int
    """How many rounds have been played."""
    model: Tensor
    buffers: Buffers
    strategy: dict[str, Tensor]

    @property
    def own_models(self) -> tuple[Tensor, Tensor]:
        """Every client's parameters and float buffers, under a strategy that has them."""
        return self.strategy["models"], self.strategy[OWN_BUFFERS]
