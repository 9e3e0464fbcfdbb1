"""Weights as other frameworks store them. Nothing is unpickled but tensors."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.core.extras import import_extra
from fedsim.core.limits import require_memory
from fedsim.core.storage.documents import read_document
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.arrays.npz_files import opened
from fedsim.data.split_files import DataFile
from fedsim.models.adaptation import has_adapters

_ADAPTER, _ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_NUMBERED = re.compile(r"(?:arr_)?(\d{1,9})")
_HALF_TYPES = (torch.bfloat16, torch.float16)
_LEAST_TELLING = 100  # so many values do not all fit a half type by chance


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Safetensors, .npz, a PyTorch file, or the folder of a peft adapter or a pretrained model."""
    if path.is_dir():
        path = path / (_ADAPTER if (path / _ADAPTER_CONFIG).exists() else "model.safetensors")
    if path.suffix.lower() == ".safetensors" or not path.is_file():
        return load_tensors(path, "Save it again.")
    if path.suffix.lower() == ".npz":
        with opened(DataFile(path, None, "")) as arrays:
            require_memory(arrays.unpacked_size, str(path), "Attack a smaller model.")
            found = {name: arrays.read(name) for name in arrays.names}
        with blame_input(f"{path} holds more than numbers", "Save the model's arrays alone."):
            native = {name: v.astype(v.dtype.newbyteorder("=")) for name, v in found.items()}
            return {name: torch.tensor(values) for name, values in native.items()}
    remedy = "Save the model's state_dict() alone, best as safetensors."
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"{path} is not a file of weights only. {remedy}") from error
    for wrapper in ("state_dict", "model_state_dict", "model"):
        state = state.get(wrapper, state) if isinstance(state, dict) else state
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{path} holds no state_dict. {remedy}")
    return state


def lora_section(path: Path) -> dict[str, Any] | None:
    """`model.lora`, if this is the folder of a peft adapter."""
    if not (path / _ADAPTER_CONFIG).is_file():
        return None
    config = read_document(path / _ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise InputError(f"{path} holds an adapter that is not LoRA, which no attack here reads.")
    layers = config.get("target_modules")
    section = {
        "rank": config.get("r"),
        "alpha": config.get("lora_alpha"),
        "dropout": config.get("lora_dropout"),
        "layers": layers if isinstance(layers, list) else None,
    }
    return {name: value for name, value in section.items() if value is not None}


def load_into(module: nn.Module, tensors: dict[str, Tensor], key: str) -> None:
    """Arrays that are only numbered, as Flower's often are, follow the order of the module's."""
    adapted = has_adapters(module) and not tensors.keys() >= module.state_dict().keys()
    peft = import_extra("peft", key) if adapted else None
    own = peft.get_peft_model_state_dict(module) if peft else module.state_dict()
    numbers = [_NUMBERED.fullmatch(name) for name in tensors]
    if all(numbers):
        names = list(own if len(own) == len(tensors) else dict(module.named_parameters()))
        if len(names) != len(tensors):
            raise InputError(
                f"{key}: it has {len(tensors)} arrays, and the model {len(own)}. Name the model "
                "that they came from."
            )
        ordered = sorted((int(number[1]), number[0]) for number in numbers if number)
        tensors = {name: tensors[stored] for name, (_, stored) in zip(names, ordered, strict=True)}
    needed = own if peft else dict(module.named_parameters())
    misfits = [name for name in needed if name not in tensors]
    misfits += [n for n, v in tensors.items() if n not in own or v.shape != own[n].shape]
    if misfits:
        raise InputError(
            f"{key}: it differs from the model in {abridge(misfits)}. Name the model that it came "
            "from."
        )
    if peft:
        peft.set_peft_model_state_dict(module, tensors)
    else:
        module.load_state_dict(tensors, strict=False)


def rounding_caveat(start: Tensor, end: Tensor) -> str | None:
    """Values that all fit a half type were stored in it, whatever their type now is."""
    for dtype in _HALF_TYPES:
        for values in (end, start):
            if values.count_nonzero() >= _LEAST_TELLING and values.to(dtype).to(values).equal(
                values
            ):
                spacing = torch.finfo(dtype).eps * torch.exp2(values.abs().log2().floor())
                share = min(1.0, float(spacing.norm() / 12**0.5 / (end - start).norm()))
                return (
                    f"The weights were stored as {str(dtype).removeprefix('torch.')}, whose "
                    f"rounding is about {share:.0%} as large as the update, and hides as much of "
                    "it. A server that gets them in full precision learns more."
                )
    return None
