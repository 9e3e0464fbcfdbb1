"""A small transformer encoder for classifying text."""

from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.data.spec import DataSpec
from fedsim.data.vocabulary import present
from fedsim.models.source import ModelSource

_EMBEDDING_DEVIATION = 0.02


class TextModel(ModelSource):
    kinds = ("tokens",)

    def _embedding(self, spec: DataSpec, dimension: int, deviation: float) -> nn.Embedding:
        if not spec.vocabulary:
            raise InputError(
                'model.name: this model takes labelled text. Use data.name = "text" or "imdb", '
                "or bring a model of your own for your token ids."
            )
        embedding = nn.Embedding(len(spec.vocabulary), dimension)
        nn.init.normal_(embedding.weight, std=deviation)
        return embedding


class _Block(nn.Module):
    """`nn.TransformerEncoderLayer` with the norms first, less its fused path, which vmap lacks."""

    def __init__(self, dimension: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(dimension), nn.Linear(dimension, 3 * dimension))
        self.merge = nn.Sequential(nn.Linear(dimension, dimension), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dimension),
            nn.Linear(dimension, hidden),
            nn.ReLU(),
            nn.Linear(hidden, dimension),
            nn.Dropout(dropout),
        )

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        parts = self.project(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        queries, keys, values = parts
        attended = nn.functional.scaled_dot_product_attention(
            queries, keys, values, real[:, None, None]
        )
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        outputs: Tensor = tokens + self.feed_forward(tokens)
        return outputs


class Encoder(nn.Module):
    def __init__(self, embedding: nn.Embedding, blocks: list[_Block], spec: DataSpec) -> None:
        super().__init__()
        dimension = embedding.embedding_dim
        self.embedding = embedding
        self.positions = nn.Parameter(torch.zeros(*spec.input_shape, dimension))
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(dimension)
        self.readout = nn.Linear(dimension, spec.outputs)

    def forward(self, ids: Tensor) -> Tensor:
        tokens, real = self.embedding(ids) + self.positions, present(ids)
        for block in self.blocks:
            tokens = block(tokens, real)
        mean = (self.norm(tokens) * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)
        scores: Tensor = self.readout(mean)
        return scores


class Transformer(TextModel):
    """A standard encoder (Vaswani et al. 2017) with learned positions, read out at its mean."""

    dimension: PositiveInt = 32
    """The width of a token."""
    layers: PositiveInt = 1
    """Blocks of attention and feed-forward layers."""
    heads: PositiveInt = 2
    """Attention heads; they divide `dimension`."""
    feed_forward: PositiveInt = 64
    """The width of the feed-forward layers."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """On each block's two branches."""

    @model_validator(mode="after")
    def _heads_divide_the_dimension(self) -> Self:
        if self.dimension % self.heads:
            raise ValueError("model.dimension must be a multiple of model.heads")
        return self

    def build(self, spec: DataSpec) -> nn.Module:
        embedding = self._embedding(spec, self.dimension, _EMBEDDING_DEVIATION)
        sizes = self.dimension, self.heads, self.feed_forward, self.dropout
        return Encoder(embedding, [_Block(*sizes) for _ in range(self.layers)], spec)
