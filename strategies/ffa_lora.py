from pydantic import Field

from fedsim import Part, PartialStrategy

from .fedavg import FedAvg


class FFALoRA(PartialStrategy, FedAvg):
    """FedAvg on low-rank adapters whose first factor is frozen. It needs `model.lora`.

    A layer is W + g B A. With one A for all clients, only B is trained and sent, and the mean of
    the clients' layers is the layer of the mean B:

        sum_i p_i B_i A = (sum_i p_i B_i) A

    Sun et al., "Improving LoRA in Privacy-preserving Federated Learning", ICLR 2024.
    """

    factors: list[str] = Field(["*.lora_A|*.lora_embedding_B"], min_length=1)
    """Patterns that name the frozen factors. The default names those that `model.lora` starts at
    random: for an embedding that is B, since its A starts at zero."""

    def frozen_part(self) -> Part:
        return Part(*self.factors)
