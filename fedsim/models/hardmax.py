"""The hardmax transformer as a text classifier."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.data.spec import DataSpec
from fedsim.data.vocabulary import present
from fedsim.models.hardmax_dynamics import hardmax_dynamics, layer, leaders
from fedsim.models.pictures.tokens import draw_leaders
from fedsim.models.source import Trained
from fedsim.models.transformer import TextModel

_COUNTED_TEXTS = 1000
_COUNTED_LEADERS = 20


class HardmaxClassifier(nn.Module):
    """Trains with a softmax, and evaluates with the hardmax. Padding is left out of both."""

    def __init__(
        self, embedding: nn.Embedding, classes: int, layers: int, alpha: float, temperature: float
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.log_alpha = nn.Parameter(torch.tensor(math.log(alpha)))
        self.readout = nn.Linear(embedding.embedding_dim, classes)
        self.layers = layers
        self.temperature = temperature

    def forward(self, ids: Tensor) -> Tensor:
        tokens, real, alpha = self.embedding(ids), present(ids), self.log_alpha.exp()
        temperature = self.temperature if self.training else 0
        for _ in range(self.layers):
            tokens = layer(tokens, alpha, absent=~real, temperature=temperature)
        mean = (tokens * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)
        scores: Tensor = self.readout(mean)
        return scores

    def follow(self, ids: Tensor) -> Tensor:
        """One text's tokens before and after each layer, in float64 and without its padding."""
        tokens = self.embedding(ids[present(ids)]).detach()
        return hardmax_dynamics(tokens, float(self.log_alpha.detach().exp()), self.layers)


class HardmaxTransformer(TextModel):
    """Embedded words move by hardmax attention, and their mean is read out.

    Each layer is

        z_i <- z_i + alpha / (1 + alpha) (mean of the z_j that maximise <z_i, z_j> - z_i)

    with one trained alpha (Alcalde, Fantuzzi and Zuazua, arXiv 2407.01602).
    """

    dimension: PositiveInt = 2
    """The embedding's dimension d."""
    layers: PositiveInt = 8
    """Layers of attention."""
    alpha: PositiveFloat = 0.05
    """The initial alpha."""
    temperature: PositiveFloat = 0.001
    """Training replaces the hardmax by a softmax at this temperature."""
    deviation: PositiveFloat = 0.1
    """The deviation of the initial embeddings. The authors' 1 learns far more slowly."""

    def build(self, spec: DataSpec) -> nn.Module:
        embedding = self._embedding(spec, self.dimension, self.deviation)
        if not spec.classes:
            raise InputError(
                'model.name: this model classifies, and the labels are scores. Use "transformer", '
                'or set data.task = "classification".'
            )
        return HardmaxClassifier(embedding, spec.outputs, self.layers, self.alpha, self.temperature)

    def inspect(self, trained: Trained, folder: Path) -> dict[str, Any]:
        model, spec = trained.module, trained.spec
        assert isinstance(model, HardmaxClassifier)
        texts = [ids for ids in trained.held_out.inputs[:_COUNTED_TEXTS] if ids.any()]
        counts = Counter(int(ids[token]) for ids in texts for token in leaders(model.follow(ids)))
        commonest = dict(counts.most_common(_COUNTED_LEADERS))
        votes = model.readout(model.embedding.weight[list(commonest)]).argmax(dim=1).tolist()
        words = {spec.vocabulary[token]: count for token, count in commonest.items()}
        draw_leaders(words, votes, spec.classes, len(texts), trained.title, folder / "leaders.png")
        return {"alpha": float(model.log_alpha.exp()), "leaders": words}
