"""Watching which of PyTorch's functions some code calls."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from fedsim.training.tasks import output_tensors

# What is listed among the functions' names although it is no function.
NO_GRAD, AUTOCAST = "no_grad", "autocast"
CUSTOM_FUNCTION = "a custom backward pass or a backward hook"
COMPILED, CHECKPOINTING = "compiled code", "activation checkpointing"
PADDED_EMBEDDING = "embedding with padding_idx"
_OF_SHAPES = {"view", "reshape", "expand", "zeros", "ones", "new_zeros", "new_ones"}
WEIGHTED_MEAN = "a mean loss with class weights"


class Operations(TorchFunctionMode):
    """Notes the calls made in its block, though not the calls that those make in turn."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self._results: dict[int, weakref.ref[Tensor]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        given = output_tensors([args, kwargs])
        self.names += [_name(func), *_options(func, kwargs)]
        self.names += [WEIGHTED_MEAN] if is_weighted_mean(func, args, kwargs) else []
        self.names += [] if torch.is_grad_enabled() else [NO_GRAD]
        self.names += [AUTOCAST] if torch.is_autocast_enabled("cpu") else []
        self.names += [COMPILED] if any(map(self._is_unexplained, given)) else []
        result = func(*args, **kwargs)
        for value in output_tensors(result):
            if not any(value is argument for argument in given):
                self._results[id(value)] = weakref.ref(value)
        return result

    def any_result_is_kept(self, expected: Iterable[Tensor]) -> bool:
        """Whether the code stored a tensor that it computed, other than as one of `expected`."""
        known = {id(value) for value in expected}
        results = [result for key, result in self._results.items() if key not in known]
        if any(result() is not None for result in results):
            gc.collect()
        return any(result() is not None for result in results)

    def _is_unexplained(self, value: Tensor) -> bool:
        """Whether it was computed out of this mode's sight, as TorchScript computes."""
        if value.grad_fn is None or isinstance(value.grad_fn, BackwardCFunction):
            return False
        return id(value) not in self._results or self._results[id(value)]() is not value


class Calls(TorchFunctionMode):
    """Notes the calls made in its block with their arguments, as far as a captured graph has them.

    That is all but the values of the `known` tensors, and of what is computed from them.
    """

    def __init__(self, known: list[Tensor], with_shapes: bool) -> None:
        super().__init__()
        self.made: list[object] = []
        self._known, self._with_shapes = {id(value): value for value in known}, with_shapes

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        if self._with_shapes or func.__name__ not in _OF_SHAPES:
            self.made.append((func, self._noted(args), kwargs and self._noted([*kwargs.items()])))
        for value in [result] if isinstance(result, Tensor) else output_tensors(result):
            self._known[id(value)] = value
        return result

    def _noted(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return None if id(value) in self._known else self._noted(value.numpy(force=True))
        if isinstance(value, list | tuple):
            return [self._noted(part) for part in value]
        return value.tobytes() if isinstance(value, np.ndarray) else repr(value)


class GeneratorStates(TorchFunctionMode):
    """Notes the state of PyTorch's generator before each call in its block that draws from it."""

    def __init__(self) -> None:
        super().__init__()
        self.before_draws: list[bytes] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        before, result = torch.get_rng_state(), func(*args, **(kwargs or {}))
        if not torch.equal(before, torch.get_rng_state()):
            self.before_draws.append(before.numpy().tobytes())
        return result


def _name(func: Any) -> str:
    name: str = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        return f"{getattr(func.__self__, '__name__', 'an attribute')}{' =' * (name == '__set__')}"
    return name


def _options(func: Callable[..., Any], kwargs: dict[str, Any]) -> list[str]:
    """An embedding's options change its gradient or its weights, so each counts by itself."""
    if func is not torch.nn.functional.embedding:
        return []
    options = ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse")
    given = [name for name in options if kwargs[name] is not None and kwargs[name] is not False]
    return [f"embedding with {name}" for name in given]


def is_weighted_mean(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Whether this call of a loss divides by the total class weight of its targets."""
    if func not in (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss):
        return False
    has_labels = not args[1].is_floating_point()  # with probabilities it divides by their number
    return has_labels and kwargs["weight"] is not None and kwargs["reduction"] == "mean"


def backward_graph(loss: Tensor) -> Iterator[Node]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
