"""Training only part of a model: `model.freeze`, and `model.lora` through peft."""

import copy
import logging
import re
import sys
import warnings
from collections.abc import Collection
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.core.extras import import_extra
from fedsim.core.options import Options
from fedsim.training.parts import name_matches
from fedsim.training.probing.traits import Traits

logger = logging.getLogger(__name__)


class Lora(Options):
    """Low-rank adaptation (Hu et al., ICLR 2022): a frozen matrix W acts as W + alpha/rank B A."""

    rank: PositiveInt = 8
    alpha: PositiveFloat = 8
    dropout: float = Field(0.0, ge=0, lt=1)
    layers: list[str] | None = Field(None, min_length=1)
    """The names of the layers to adapt, or their endings."""


def with_frozen(patterns: list[str], module: nn.Module) -> nn.Module:
    """Each pattern in turn freezes what it matches, or after a "!" leaves that as it was."""
    named = list(module.named_parameters(remove_duplicate=False))
    frozen: set[nn.Parameter] = set()
    for pattern in patterns:
        bare = pattern.removeprefix("!")
        found = {value for name, value in named if name_matches(name, bare)}
        if not found:
            parts = dict.fromkeys(".".join(name.split(".")[:2]) for name, _ in named)
            raise InputError(
                f"model.freeze: '{bare}' matches no parameter. Their names begin with "
                f"{abridge(parts, 15)}."
            )
        frozen = frozen | found if bare == pattern else frozen - found
    for value in frozen:
        value.requires_grad_(False)
    _fix_statistics(module, frozen)
    return module


def with_lora(lora: Lora, new_parts: Collection[str], module: nn.Module) -> nn.Module:
    """`new_parts`, such as the head, get no adapters, and train in full."""
    peft = import_extra("peft", "model.lora")
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.layers or _usual_layers(peft, module, new_parts),
        modules_to_save=list(new_parts) or None,
    )
    remedy = "Name dense, convolutional or embedding layers in model.lora.layers."
    with blame_input("model.lora: peft cannot adapt it", remedy), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft then sets itself
        adapted: nn.Module = peft.get_peft_model(module, config)
    for ending in lora.layers or []:  # peft is content if any one of them matches
        if not any(_is_called(name, ending) for name in _adapted_layers(adapted)):
            raise InputError(
                f"model.lora.layers: '{ending}' is no layer that takes an adapter. Check the name; "
                "a head needs none, since it trains in full."
            )
    # An adapter holds no running statistics, so it would not load to the model that was trained.
    _fix_statistics(adapted, {v for v in adapted.parameters() if not v.requires_grad}, True)
    for layer in adapted.modules():  # in evaluation, their fast paths would go round the adapters
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0
        elif isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
    return adapted


def require_adapters_in_use(module: Any, traits: Traits) -> None:
    """An adapter gets no gradient if its layer is unused, or if only the layer's weight is used."""
    if not has_adapters(module):
        return
    layers, unreached = (
        _adapted_layers(module),
        {n.partition(".lora_")[0] for n in traits.unreached},
    )
    idle = {name for name in layers if f"base_model.model.{name}" in unreached}
    named = module.active_peft_config.target_modules if idle else None
    if not isinstance(named, set):  # nobody asked for these layers by name
        if idle and not traits.may_branch:
            logger.warning("model.lora: the model never calls %s.", abridge(sorted(idle)))
        return
    for ending in sorted(named):
        matches = {name for name in layers if _is_called(name, ending)}
        # A model that branches, as one with experts does, may call some of them on other data.
        if (own := matches & idle) and (own == matches or not traits.may_branch):
            raise InputError(
                f"model.lora.layers: the adapter on {abridge(sorted(own), 3)} would never train, "
                "because the model does not call that layer. nn.MultiheadAttention, for one, only "
                f"reads its weight. Leave '{ending}' out, or give the full names of the others."
            )


def has_adapters(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel)


def unwrapped(module: Any) -> nn.Module:
    """The module itself, with its adapters in place but without peft's wrapper."""
    inner: nn.Module = module.get_base_model() if has_adapters(module) else module
    return inner


def merged(module: Any) -> nn.Module:
    """The module, or a plain copy of it whose weights include its adapters."""
    plain: nn.Module = copy.deepcopy(module).merge_and_unload() if has_adapters(module) else module
    return plain


def _adapted_layers(module: nn.Module) -> list[str]:
    return [name for name, part in unwrapped(module).named_modules() if hasattr(part, "lora_A")]


def _is_called(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _usual_layers(peft: Any, module: nn.Module, new_parts: Collection[str]) -> str | None:
    """peft's choice for an architecture that it knows, or else all dense and convolutional ones."""
    architecture = getattr(getattr(module, "config", None), "model_type", None)
    if architecture in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        return None
    return "|".join(  # a list would also match the names' endings
        re.escape(name)
        for name, layer in module.named_modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
        if not any(f"{name}.".startswith(f"{part}.") for part in new_parts)
    )


def _fix_statistics(module: nn.Module, frozen: set[nn.Parameter], bare_too: bool = False) -> None:
    """Of the normalisation layers whose parameters are all frozen, or with `bare_too` are none."""
    for layer in module.modules():
        own = set(layer.parameters())
        if getattr(layer, "track_running_stats", False) and own <= frozen and (own or bare_too):
            layer.eval()
