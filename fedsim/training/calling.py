"""How a module is called on a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Call:
    """A tuple of inputs is passed by position, a dict by name, and anything else as it is."""

    preprocess: Callable[[Tensor], Tensor] | None = None
    """A pretrained model's own, for its one input."""
    input_name: str | None = None
    """The name under which that one input is passed."""
    target_name: str | None = None
    """That under which the targets are, for a module that needs them."""
    returns_loss: bool = False
    """Whether the outputs then hold the loss, as those of Hugging Face's models do."""
    masked_id: int | None = None
    """The padding among token ids. A batch without an `attention_mask` gets one that hides it."""

    def __call__(self, module: nn.Module, inputs: Any, targets: Tensor | None) -> Any:
        if self.preprocess is not None:
            inputs = self.preprocess(inputs)
        named = {self.target_name: targets} if self.target_name else {}
        if self.masked_id is not None:
            named |= _lacking_mask(inputs, self.masked_id)
        if isinstance(inputs, dict):
            return module(**inputs, **named)
        if self.input_name:
            return module(**{self.input_name: inputs}, **named)
        return module(*inputs, **named) if type(inputs) is tuple else module(inputs, **named)


def _lacking_mask(inputs: Any, padding: int) -> dict[str, Tensor]:
    if isinstance(inputs, dict) and "attention_mask" not in inputs:
        inputs = inputs.get("input_ids")
    return {"attention_mask": (inputs != padding).long()} if isinstance(inputs, Tensor) else {}


def loss_in(outputs: Any) -> Tensor | None:
    found = outputs.get("loss") if isinstance(outputs, dict) else getattr(outputs, "loss", None)
    return found if isinstance(found, Tensor) and found.numel() == 1 else None
