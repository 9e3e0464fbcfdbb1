"""Checking that a module and its loss fit the data, on a few samples."""

import copy
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fedsim.core.errors import InputError, blame_input
from fedsim.data.samples import Collated
from fedsim.data.spec import DataSpec
from fedsim.training.copying import reachable
from fedsim.training.module_with_loss import ModuleWithLoss
from fedsim.training.tasks import Loss, output_tensors


def outputs_on(with_loss: ModuleWithLoss, batch: Collated, spec: DataSpec) -> Any:
    if isinstance(batch.inputs, Tensor):
        shape = f"[{', '.join(map(str, ['batch', *batch.inputs.shape[1:]]))}]"
        remedy = (
            "Match its first layer to them. nn.Flatten() makes images into rows, and "
            "nn.LazyLinear takes rows of any width."
        )
        if spec.vocabulary:
            remedy = (
                f"Match it to data.length, and give its embedding {len(spec.vocabulary):,} rows: "
                "one for each word, and row 0 for the padding."
            )
        elif not batch.inputs.is_floating_point():
            remedy += " Integer inputs stay integers, so return floats unless they are token ids."
    else:
        shape = str(tree_map_only(Tensor, lambda values: list(values.shape), batch.inputs))[:200]
        remedy = "A tuple is passed by position and a dict by name, so keep only its arguments."
    with blame_input(f"model.name: the module cannot take this data's inputs, {shape}", remedy):
        return with_loss.task.call(with_loss.module.eval(), *batch.clone())


def require_fitting_outputs(outputs: Any, targets: Tensor, spec: DataSpec) -> None:
    """Check the outputs for a built-in loss, which takes the first of several."""
    tensors, wanted = output_tensors(outputs), [len(targets), spec.outputs]
    wanted = list(targets.shape) if spec.positions else wanted
    shapes = [list(tensor.shape) for tensor in tensors]
    found = shapes[0] if shapes else []
    if spec.classes:
        fits = len(found) == 2 and found[0] == wanted[0] and found[1] >= wanted[1]
    else:
        fits = found[:1] == wanted[:1] and tensors[0].numel() == math.prod(wanted)
    if found != wanted and wanted in shapes:
        raise InputError(
            f"model.name: the module returns tensors of the shapes {shapes}, and the loss takes "
            f"the first. Return the one of shape {wanted} first, or set model.loss."
        )
    if not fits:
        from_one = spec.classes[:1] == ("0",) and found == [wanted[0], wanted[1] - 1]
        raise InputError(
            f"model.name: for {len(targets)} samples the module returns "
            f"{found or type(outputs).__name__}, and this data needs {wanted}. Change its last "
            f"layer, or set model.loss.{' Labels count from 0.' * from_one}"
        )


@torch.no_grad()
def require_fitting_loss(loss: Loss, outputs: Any, targets: Tensor, spec: DataSpec) -> None:
    shapes = ", ".join(str(list(tensor.shape)) for tensor in output_tensors(outputs))
    given = f"It gets outputs of shape {shapes} and targets of shape {list(targets.shape)}."
    if spec.classes and not spec.next_token:  # a few samples may well miss the last class
        largest = len(spec.classes) - 1
        given += f" Labels count from 0, and the largest here is {largest}."
        targets = targets.clone()
        targets.view(-1)[-1] = largest
    with blame_input("model.loss: the function failed", given):
        value = loss(outputs, targets.clone())
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise InputError("model.loss: the function must return the batch mean, as a tensor.")
    # This call is ours, and a loss need not support it.
    guard = _BroadcastGuard(len(targets))
    with suppress(Exception), torch.enable_grad(), guard:
        loss(with_tensors(outputs, _as_leaf), targets.clone())
    if guard.shapes:
        raise InputError(
            f"model.loss: it combines tensors of the shapes {guard.shapes}, which broadcasts every "
            "output against every target. Regression targets have the shape [n, 1] and labels "
            "[n]; give the outputs the same shape."
        )


@torch.no_grad()
def returns_sum(loss: Loss, outputs: Any, targets: Tensor) -> bool:
    """Whether the loss doubles when every sample is there twice."""
    with suppress(Exception):  # the second call is ours, and a loss need not support it
        once = loss(with_tensors(outputs, Tensor.clone), targets.clone())
        doubled = with_tensors(outputs, lambda tensor: torch.cat([tensor, tensor]))
        twice = loss(doubled, torch.cat([targets, targets]))
        return bool(once != 0 and torch.isclose(twice, 2 * once, atol=0))
    return False


def with_tensors(outputs: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a module's outputs, of whatever structure, with each tensor changed."""
    tensors = (value for value in reachable(outputs) if isinstance(value, Tensor))
    return copy.deepcopy(outputs, {id(value): change(value) for value in tensors})


def _as_leaf(value: Tensor) -> Tensor:
    return value.detach().requires_grad_(value.is_floating_point()).clone()


class _BroadcastGuard(TorchFunctionMode):
    """Notes a call that pairs every output with every target, as `[n]` and `[n, 1]` would.

    A loss that means to do so writes both axes out, as `[n, 1]` and `[1, n]`.
    """

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        self.shapes = ""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of this for some losses
            result = func(*args, **(kwargs or {}))
        pair = output_tensors([args, kwargs])[:2]
        if len(pair) < 2 or pair[0].requires_grad == pair[1].requires_grad:
            return result
        flat, deep = sorted(pair, key=Tensor.dim)
        if flat.dim() == deep.dim() or not flat.shape[:1] == deep.shape[:1] == (self._samples,):
            return result
        crosses = deep.shape[deep.dim() - flat.dim()] == 1
        name = getattr(func, "__name__", "")
        is_spread = isinstance(result, Tensor) and result.numel() > deep.numel()
        if crosses and (is_spread or name.endswith("_loss") or name in ("kl_div", "dist")):
            self.shapes = self.shapes or f"{list(pair[0].shape)} and {list(pair[1].shape)}"
        return result
