import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus

from fedsim import Cohort, LocalBatch, Update

from .fedavg import FedAvg


class Moon(FedAvg):
    """Model-contrastive learning: features are drawn to the server's, and from the client's last.

    With r, r_z and r_old a sample's features under the model in training, the server's and the
    client's model of its last round, the loss gains the batch's mean of

        mu log(1 + exp((cos(r, r_old) - cos(r, r_z)) / temperature))

    The other two models are in evaluation mode. A client's first round has no such term.

    Li, He and Song, "Model-Contrastive Federated Learning", CVPR 2021.
    """

    mu: NonNegativeFloat = 1.0
    """The weight of the contrastive term; 0 is FedAvg."""
    temperature: PositiveFloat = 0.5
    """The smaller, the sharper the contrast."""
    layer: str | None = None
    """The layer whose input is the features. Left out: the last dense or convolutional one."""

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"model": start, "has_trained": start.new_zeros(())}

    def client_buffer_state(self, buffers: Tensor) -> dict[str, Tensor]:
        return {"buffers": buffers}

    def train(self, cohort: Cohort, z: Tensor) -> Update:
        old, weights = cohort.state, self.mu * cohort.state["has_trained"]

        def features(batch: LocalBatch, *model: Tensor) -> Tensor:
            return _rows(batch.forward(*model, layer=self.layer).features)

        def loss(batch: LocalBatch) -> Tensor:
            own, row = batch.forward(layer=self.layer), batch.row
            r, r_old = _rows(own.features), features(batch, old["model"][row], old["buffers"][row])
            contrast = cosine_similarity(r, r_old) - cosine_similarity(r, features(batch, z))
            return own.loss + weights[row] * softplus(contrast / self.temperature).mean()

        buffers = cohort.buffers
        u = cohort.descend(z, buffers=buffers, loss=loss if self.mu else None)
        keep = {"model": u, "buffers": buffers, "has_trained": torch.ones_like(weights)}
        return Update(send={"delta": u - z}, keep=keep)


def _rows(features: Tensor) -> Tensor:
    return features.reshape(len(features), -1)
