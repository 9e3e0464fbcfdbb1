import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedsim import Cohort, PersonalStrategy, Pull, Update

from .fedavg import FedAvg


class Ditto(PersonalStrategy, FedAvg):
    """FedAvg, beside which each client trains a personal model that is held near the server's.

    The personal model v_i starts as the initial model, has buffers of its own, and is never sent.
    With z as the client received it, v_i descends on

        f_i(v) + strength/2 |v - z|^2

    A client that has not yet trained is served by z.

    Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization", ICML 2021.
    """

    strength: NonNegativeFloat = 1.0
    """The weight (lambda) of the proximal term toward z; at 0 each client trains alone."""
    personal_epochs: PositiveFloat | None = None
    """For v_i in a round. Left out: as many as for the shared model."""

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"model": start, "has_trained": torch.tensor([False])}

    def client_buffer_state(self, buffers: Tensor) -> dict[str, Tensor]:
        return {"buffers": buffers}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        delta, own = cohort.descend(z).sub_(z), cohort.state
        own["model"] = cohort.descend(
            own["model"],
            Pull(z, self.strength),
            epochs=self.personal_epochs,
            buffers=own["buffers"],
        )
        own["has_trained"].fill_(True)
        return Update(send={"delta": delta}, keep=own)

    def personal_model(self, cohort: Cohort, z: Tensor) -> tuple[Tensor, Tensor]:
        own, has_trained = cohort.state, cohort.state["has_trained"]
        return own["model"].where(has_trained, z), own["buffers"].where(has_trained, cohort.buffers)
