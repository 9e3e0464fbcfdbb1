"""A language model's last token is no input to anything, but it is the target of the one before.

The head's gradient is the sum over positions of (p - y) h, with y the target and h the head's
input. Once the texts are known so is every h, and least squares gives each position's p - y.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedsim.federation.stages.recording.store import NO_TOKEN

from ..cases.observation import Observation
from ..client.layers import inputs_of, layers_of


@torch.no_grad()
def with_last_tokens(view: Observation, texts: list[Tensor]) -> list[Tensor]:
    """It takes exact gradients, so under dropout, Adam or noise the texts stay as they are."""
    is_exact = view.settings.optimizer == "sgd" and not (view.dropout or view.defence)
    if not (is_exact and view.space.spec.next_token) or (found := _head(view)) is None:
        return texts
    head, place = found
    ids = pad_sequence(texts, batch_first=True, padding_value=NO_TOKEN)
    forward = partial(view.model.with_loss, view.space.to_model(ids), None)
    states = inputs_of([head], forward)[0][ids != NO_TOKEN]
    ends = torch.tensor([len(text) for text in texts]).cumsum(dim=0) - 1
    unmixing = torch.linalg.pinv(states.double(), rtol=1e-6)[:, ends].to(states)
    targets = (view.split(view.mean_gradient)[place] @ unmixing).argmin(dim=0)
    return [
        torch.cat([text, target[None]])[: view.space.text_length]
        for text, target in zip(texts, targets, strict=True)
    ]


def _head(view: Observation) -> tuple[nn.Module, int] | None:
    """With the place of its weight, which a tied embedding table may own."""
    head = getattr(view.model.module, "get_output_embeddings", lambda: None)()
    if head is None:
        return None
    for layer in layers_of(view):
        if "weight" in layer.parts and layer.module.weight is head.weight:
            return head, layer.parts["weight"]
    return None
