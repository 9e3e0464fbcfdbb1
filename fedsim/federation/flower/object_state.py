"""An object's attributes as tensors, so that a Flower strategy is checkpointed without a pickle."""

import json
import logging
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

_OUTLINE = "outline"
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set)}


def capture(instance: object) -> dict[str, Tensor]:
    """The arrays among its attributes, and under `outline` the rest as JSON.

    Functions, paths and loggers are taken to be what the constructor made them.
    """
    arrays: dict[str, Tensor] = {}
    outline = {}
    for name, value in vars(instance).items():
        if not (callable(value) or isinstance(value, PurePath | logging.Logger)):
            try:
                outline[name] = _encode(value, arrays)
            except TypeError as error:
                raise TypeError(
                    f"its attribute '{name}' cannot be checkpointed: {error}"
                ) from error
    text = bytearray(json.dumps(outline).encode())
    return arrays | {_OUTLINE: torch.frombuffer(text, dtype=torch.uint8)}


def restore(instance: object, state: dict[str, Tensor]) -> None:
    outline = json.loads(state[_OUTLINE].numpy().tobytes())
    vars(instance).update({name: _decode(value, state) for name, value in outline.items()})


def _encode(value: Any, arrays: dict[str, Tensor]) -> Any:
    if isinstance(value, np.ndarray | np.generic | Tensor):
        kind = "tensor" if isinstance(value, Tensor) else "array" if value.ndim else "scalar"
        key = str(len(arrays))
        arrays[key] = (
            value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        )
        return [kind, key]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, ArrayRecord):
        return ["record", {name: _encode(array.numpy(), arrays) for name, array in value.items()}]
    if type(value) is dict:
        return ["dict", [[_encode(k, arrays), _encode(v, arrays)] for k, v in value.items()]]
    if type(value) in _COLLECTIONS.values():
        return [type(value).__name__, [_encode(item, arrays) for item in value]]
    raise TypeError(
        f"it holds a {type(value).__name__}, and only numbers, text, arrays, tensors, "
        "ArrayRecords and lists, tuples, sets and dicts of them can be stored"
    )


def _decode(encoded: Any, arrays: dict[str, Tensor]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, content = encoded
    if kind in ("tensor", "array", "scalar"):
        return arrays[content] if kind == "tensor" else arrays[content].numpy()[()]
    if kind == "record":
        return ArrayRecord({n: Array(np.asarray(_decode(a, arrays))) for n, a in content.items()})
    if kind == "dict":
        return {_decode(key, arrays): _decode(value, arrays) for key, value in content}
    return _COLLECTIONS[kind](_decode(item, arrays) for item in content)
