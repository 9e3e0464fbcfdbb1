"""What a module that follows transformers' conventions needs beside its token ids."""

import inspect
from contextlib import suppress
from typing import Any

from torch import nn

from fedsim.data.spec import DataSpec
from fedsim.data.vocabulary import PADDING
from fedsim.models.adaptation import unwrapped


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
