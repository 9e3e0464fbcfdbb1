"""How many samples of each class an update came from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..cases.case import UnattackableError
from ..cases.observation import Observation
from .layers import forward_with_hook, layers_of


def infer_labels(views: Sequence[Observation], inputs: Any) -> Tensor:
    """In ascending order. `inputs` stand in for the client's, as the model takes them."""
    shares = torch.stack([_shares_of_classes(view, inputs) for view in views]).mean(dim=0)
    return torch.repeat_interleave(apportion(shares.clamp(min=0) + 1e-9, views[0].samples))


def _shares_of_classes(view: Observation, inputs: Any) -> Tensor:
    """Under cross-entropy the output bias has the gradient p_k - n_k / N.

    Here p_k is the mean softmax output for class k along the path. Without a bias, the weights'
    gradient along the mean feature takes its place.
    """
    classes = len(view.space.spec.classes)
    calls: list[tuple[nn.Module, Tensor]] = []
    ends = [view.start, view.start + 2 * view.middle * view.update]
    outputs = [
        forward_with_hook(view, end, inputs, lambda *call: calls.append(call)) for end in ends
    ]
    head, features = calls[-1] if calls else (None, inputs)
    if not isinstance(head, nn.Linear) or outputs[0].shape[1:] != (head.out_features,):
        raise UnattackableError(
            "Labels can be inferred only if the model ends in a trainable dense layer. Use "
            "`fedsim attack` with --labels known."
        )
    parts = next(layer.parts for layer in layers_of(view) if layer.module is head)
    gradients = view.split(view.mean_gradient)
    if "bias" in parts:
        error = gradients[parts["bias"]]
    else:
        feature = features.mean(dim=0)
        error = gradients[parts["weight"]] @ feature / feature.square().sum()
    scores = torch.cat(outputs)
    if scores.shape[1] == 1:  # one logit: the second class against the first
        scores, error = (
            torch.cat([torch.zeros_like(scores), scores], dim=1),
            torch.cat([-error, error]),
        )
    return (scores.softmax(dim=1).mean(dim=0) - error)[:classes].nan_to_num()


def apportion(shares: Tensor, total: int) -> Tensor:
    """Whole numbers that add up to `total`, by the largest remainders."""
    quotas = total * shares.double() / shares.double().sum()
    counts = quotas.floor().long()
    counts[(quotas - counts).topk(total - int(counts.sum())).indices] += 1
    return counts
