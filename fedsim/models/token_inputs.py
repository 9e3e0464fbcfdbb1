"""Token ids: whether a module takes all that occur, and what transformers' models need beside."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from fedsim.core.errors import InputError, blame_input
from fedsim.data.dataset import Dataset
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec
from fedsim.data.vocabulary import PADDING
from fedsim.models.adaptation import unwrapped
from fedsim.training.module_with_loss import ModuleWithLoss
from fedsim.training.tasks import output_tensors


def fitted_to_tokens(spec: DataSpec, module: nn.Module) -> DataSpec:
    """With the module's own padding id, and for a decoder the name under which it takes labels."""
    if (config := _config(module)) is None or not _are_token_ids(spec):
        return spec
    changes: dict[str, object] = {
        "padding": PADDING if spec.vocabulary else getattr(config, "pad_token_id", None)
    }
    if spec.positions and getattr(config, "is_encoder_decoder", False):
        changes["target_name"] = spec.target_name or "labels"
    return spec.model_copy(update=changes)


def masked_id(spec: DataSpec, module: nn.Module) -> int | None:
    """The id that attention must leave out, where the samples bring no mask of their own.

    A decoder that pads with its end-of-text token needs none: no token looks at later ones.
    """
    if (config := _config(module)) is None:
        return None
    ends = getattr(config, "eos_token_id", None)
    is_an_end = spec.padding in (ends if isinstance(ends, list) else [ends])
    return None if is_an_end and not getattr(config, "is_encoder_decoder", False) else spec.padding


@torch.no_grad()
def require_every_text_works(with_loss: ModuleWithLoss, data: Dataset) -> None:
    """Try the two that a few examples miss: one with the highest id, and one without a word."""
    if not data.spec.vocabulary:
        return
    module = with_loss.copy().module.eval()
    stores = [s for s in (data.train, *data.held_out.values()) if isinstance(s, Samples) and len(s)]
    for store in stores:
        highest, empty = store.inputs.amax(dim=1), (store.inputs == PADDING).all(dim=1)
        rows = torch.stack([highest.argmax(), empty.int().argmax()])
        batch = store[rows.numpy()].whole().clone()
        with blame_input(
            f"model.name: the module cannot take token ids up to {int(highest.max()):,}",
            "Ids count from 1, and 0 is the padding, so give its embedding "
            f"{len(data.spec.vocabulary):,} rows.",
        ):
            outputs = output_tensors(with_loss.task.call(module, *batch))
        if empty.any() and not all(values.isfinite().all() for values in outputs):
            raise InputError(
                "model.name: a text has no word of the vocabulary, and so is all padding, on which "
                "the module's output is not finite. Leave the first position out of its padding "
                "mask, as with mask[:, 0] = False."
            )


def forward_parameters(module: nn.Module) -> list[str]:
    """Those of `forward`, also under peft's wrapper. TorchScript's has no signature."""
    with suppress(ValueError):
        return list(inspect.signature(unwrapped(module).forward).parameters)
    return []


def _config(module: nn.Module) -> Any:
    """That of the model of transformers which the module is, or passes its mask on to."""
    if "attention_mask" not in forward_parameters(module):
        return None
    configs = (getattr(part, "config", None) for part in module.modules())
    return next((config for config in configs if hasattr(config, "model_type")), None)


def _are_token_ids(spec: DataSpec) -> bool:
    match spec.inputs:
        case []:
            return spec.kind == "tokens"
        case [lone]:
            return lone.dtype.startswith("int")
        case several:
            return any(form.name == "input_ids" for form in several)
