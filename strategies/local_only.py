import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from fedsim import Aggregate, Cohort, PersonalStrategy, Replies, Server, Update


class LocalOnly(PersonalStrategy):
    """The lower bound: every client trains alone, and nothing is sent.

    In a simulation, the reported loss and accuracy are the mean over the clients' own models, and
    the saved model is that of the client with the most samples.

    Limit: a model that has seen one client's samples serves the common test set worse.
    """

    spread: NonNegativeFloat = 0.0
    """Each coordinate of a client's initial model is moved by up to this much, uniformly."""

    shares_model = False

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"model": start, "has_trained": torch.tensor([False])}

    def client_buffer_state(self, buffers: Tensor) -> dict[str, Tensor]:
        return {"buffers": buffers}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        own = cohort.state
        if self.spread:
            uniform = torch.erf(cohort.normal("spread") / math.sqrt(2))
            own["model"] += self.spread * uniform * ~own["has_trained"]
        own["model"] = cohort.descend(own["model"], buffers=own["buffers"])
        own["has_trained"].fill_(True)
        return Update(send={}, keep=own)

    def aggregate(self, server: Server, replies: Replies) -> Aggregate:
        return Aggregate(server.model)

    def personal_model(self, cohort: Cohort, z: Tensor) -> tuple[Tensor, Tensor]:
        return cohort.state["model"], cohort.state["buffers"]
