"""An LSTM over tokens, which classifies a text or predicts each next token."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fedsim.data.spec import DataSpec
from fedsim.data.vocabulary import present
from fedsim.models.transformer import TextModel


class Recurrent(nn.Module):
    def __init__(self, embedding: nn.Embedding, hidden: int, layers: int, spec: DataSpec) -> None:
        super().__init__()
        self.embedding, self.scores_each_token = embedding, spec.positions
        self.lstm = nn.LSTM(embedding.embedding_dim, hidden, layers, batch_first=True)
        self.readout = nn.Linear(hidden, len(spec.classes) if spec.positions else spec.outputs)

    def forward(self, ids: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(ids))
        if not self.scores_each_token:
            places = torch.arange(ids.shape[1], device=ids.device)
            is_last = places == (places * present(ids)).amax(dim=1, keepdim=True)
            states = (states * is_last[..., None]).sum(dim=1)
        scores: Tensor = self.readout(states)
        return scores


class Lstm(TextModel):
    """An embedding and stacked LSTM layers, with the sizes of LEAF's model for Shakespeare.

    A text is read out after its last token. With a target for each position, it is a language
    model, whose tokens are numbered as its targets are.
    """

    dimension: PositiveInt = 8
    """The width of a token."""
    hidden: PositiveInt = 256
    """The width of each layer's state."""
    layers: PositiveInt = 2
    """How many LSTM layers."""

    def build(self, spec: DataSpec) -> nn.Module:
        if spec.positions and spec.classes:
            embedding = nn.Embedding(len(spec.classes), self.dimension)
        else:
            embedding = self._embedding(spec, self.dimension, deviation=1)
        return Recurrent(embedding, self.hidden, self.layers, spec)
