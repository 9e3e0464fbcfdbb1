"""How a hardmax transformer reaches its verdict on one text."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.data.spec import DataSpec
from fedsim.data.vocabulary import encode, tokens_of
from fedsim.models.hardmax import HardmaxClassifier
from fedsim.models.hardmax_dynamics import leaders
from fedsim.models.pictures.tokens import draw_tokens


@dataclass(frozen=True)
class Explanation:
    classes: tuple[str, ...]
    readout: nn.Linear
    words: list[str]
    """The word of each token."""
    unused: list[str]
    """Words that the vocabulary lacks, or that come after the last token."""
    states: Tensor

    @classmethod
    def of(cls, model: nn.Module, spec: DataSpec, text: str) -> "Explanation":
        assert isinstance(model, HardmaxClassifier)
        written = tokens_of(text, spec)
        (ids,) = encode([written], spec)
        if not (words := [spec.vocabulary[token] for token in ids.tolist() if token]):
            raise InputError(
                "No word of the text is in the run's vocabulary.txt. Try a longer one."
            )
        unused = [word for word in dict.fromkeys(written) if word not in words]
        readout = model.readout.double().requires_grad_(False)
        return cls(spec.classes, readout, words, unused, model.follow(ids))

    @property
    def probabilities(self) -> Tensor:
        return torch.softmax(self.readout(self.states[-1].mean(dim=0)), dim=0)

    @property
    def verdict(self) -> str:
        return self.classes[int(self.probabilities.argmax())]

    @property
    def probability(self) -> float:
        return float(self.probabilities.max())

    def leading_words(self) -> list[tuple[str, int, str]]:
        """Each leader, the layer from which it leads, and the class that it alone would get."""
        votes = self.readout(self.states[-1]).argmax(dim=1).tolist()
        found = leaders(self.states).items()
        return [(self.words[token], layer, self.classes[votes[token]]) for token, layer in found]

    def draw(self, path: Path) -> None:
        """The decision line is the one between the two likeliest classes."""
        left, right = sorted(self.probabilities.topk(2).indices.tolist())
        weight, bias = self.readout.weight, self.readout.bias
        draw_tokens(
            self.states,
            {token: self.words[token] for token in leaders(self.states)},
            weight[right] - weight[left],
            float(bias[right] - bias[left]),
            {label: self.classes[label] for label in (left, right)},
            f"Verdict: {self.verdict}, with probability {self.probability:.2f}",
            path,
        )
