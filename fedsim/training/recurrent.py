"""Recurrent layers on a GPU, where cuDNN keeps what a backward pass needs only in training mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})


class DifferentiableRecurrence(TorchFunctionMode):
    """Runs a layer that is in evaluation mode as one in training mode without dropout."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__name__", None) in RECURRENT and torch.is_grad_enabled():
            # A packed batch comes with its sizes, which moves the other arguments along.
            rate = 5 if isinstance(args[3], bool) else 6
            if not args[rate + 1]:
                args = (*args[:rate], 0.0, True, *args[rate + 2 :])
        return func(*args, **(kwargs or {}))
