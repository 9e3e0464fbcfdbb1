"""The user's module and its loss as one `nn.Module`, to be copied, moved and trained together."""

import copy
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedsim.training.copying import copy_module, gradient_hooks, reachable
from fedsim.training.tasks import Task

LOSS_PREFIX = "fedsim.loss."
_OF_ANY_MODULE = set(vars(nn.Module()))


def path_of(name: str) -> str:
    """Where a tensor lies in a `ModuleWithLoss`, given the name under which it is stored."""
    return f"loss.{name.removeprefix(LOSS_PREFIX)}" if is_of_loss(name) else f"module.{name}"


def name_of(path: str) -> str:
    """The module's tensors keep their own names, and those of a loss get a prefix."""
    owner, _, name = path.partition(".")
    return LOSS_PREFIX + name if owner == "loss" else name


def is_of_loss(name: str) -> bool:
    return name.startswith(LOSS_PREFIX)


class ModuleWithLoss(nn.Module):
    def __init__(self, module: nn.Module, task: Task) -> None:
        super().__init__()
        self.module = module
        self.loss = task.user_loss if isinstance(task.user_loss, nn.Module) else None
        self.task = task
        self.mode_switches = list(_mode_switches(module))
        """The parts whose mode in training is not their parent's, outermost first."""
        self.constants: frozenset[str] = frozenset()
        """Frozen parameters that are known never to change. All copies share them."""
        self._followers: list[_Follower] = []

    @classmethod
    def copy_of(cls, module: nn.Module, task: Task, takes_weights: bool = False) -> Self:
        """From the user's own objects. A number that she later sets on the loss still counts.

        With `takes_weights` nobody else uses the module, and its parameters are not copied.
        """
        original, taken = cls(module, task), module.parameters() if takes_weights else ()
        made, copies = copy_module(original, taken, original._outside())
        for value in reachable(task.user_loss, {id(part) for part in module.modules()}):
            own = copies.get(id(value), value)
            if own is not value and not isinstance(value, Tensor) and _fields(value):
                made._followers.append(_Follower(_fields(value), own))
        fixed = [part for part in made.loss.modules() if not part.training] if made.loss else []
        trained = {id(value) for value in made.module.parameters()}
        for value in (v for part in fixed for v in part.parameters(recurse=False)):
            value.requires_grad_(value.requires_grad and id(value) in trained)
        return made

    def adapt(self, change: Callable[[nn.Module], nn.Module]) -> None:
        """Replace the module with a change of it, which sees it in the modes of training."""
        self.module = change(self.train().module)
        self.mode_switches = list(_mode_switches(self.module))

    def follow_settings(self) -> None:
        for follower in self._followers:
            follower.follow()

    def forward(self, inputs: Any, targets: Tensor | None, shares: Tensor | None = None) -> Any:
        """The loss or, without targets, the module's outputs."""
        self.follow_settings()
        if targets is None:
            return self.task.call(self.module, inputs, None)
        return self.task.objective(self.module, inputs, targets, shares)

    def train(self, mode: bool = True) -> Self:
        """The loss stays in the mode that it was given in."""
        self.training = mode
        self.module.train(mode)
        for name, training in self.mode_switches if mode else []:
            self.module.get_submodule(name).train(training)
        return self

    def tensor(self, name: str) -> Tensor:
        owner, _, attribute = path_of(name).rpartition(".")
        value: Tensor = getattr(self.get_submodule(owner), attribute)
        return value

    def cast(self, dtype: torch.dtype) -> Self:
        """Unlike `to`, this leaves complex buffers their imaginary parts."""
        return self.double() if dtype == torch.float64 else self.float()

    def copy(self, shared: Collection[str] = ()) -> Self:
        """The parameters named in `shared`, which may be a pretrained body, take no memory."""
        return copy_module(self, map(self.tensor, {*shared, *self.constants}), self._outside())[0]

    def _outside(self) -> list[object]:
        """A loss is the user's own live object, but for its tensors and its ways to the module."""
        own = {id(part) for part in self.module.modules()}
        parts = [part for part in self.loss.modules() if id(part) not in own] if self.loss else []
        held = [v for part in parts for name, v in vars(part).items() if name not in _OF_ANY_MODULE]
        found = held if self.loss else [self.task.user_loss]
        return [v for v in found if not isinstance(v, Tensor)]

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch drops a parameter's hooks when it copies or pickles it, so they are added."""
        extras = [(value, gradient_hooks(value), vars(value)) for value in self.parameters()]
        return vars(self) | {"_extras": [own for own in extras if any(own[1]) or own[2]]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for value, (before, after), attributes in state.pop("_extras"):
            vars(value).update(attributes)
            for hook in before.values() if before and value.requires_grad else []:
                value.register_hook(hook)
            for hook in after.values() if after and value.requires_grad else []:
                value.register_post_accumulate_grad_hook(hook)
        vars(self).update(state)


class _Follower:
    """Passes the numbers and texts that the user sets on one of her objects on to its copy."""

    __slots__ = ("_copied", "_fields", "_first")  # where `copy_module` does not search

    def __init__(self, fields: dict[Any, Any], copied: object) -> None:
        self._fields, self._copied = fields, copied
        self._first = {n: v for n, v in fields.items() if isinstance(v, int | float | str)}

    def follow(self) -> None:
        for name, first in self._first.items():
            if (now := self._fields.get(name, first)) != first:
                self._first[name] = math.nan  # she may yet set it back
                _fields(self._copied)[name] = now

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Follower":
        other = _Follower(self._fields, copy.deepcopy(self._copied, memo))
        other._first = self._first
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return _Follower, ({}, None)  # in another process there is nothing to follow


def _fields(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _mode_switches(module: nn.Module) -> Iterator[tuple[str, bool]]:
    """A part in evaluation mode stays there, unless the whole model came in that mode.

    A pretrained model comes so, perhaps inside a wrapper. If it has been given a new layer, which
    is in training mode, its frozen parts are taken to be meant as they are.
    """
    if not any(part.training for part in module.modules() if list(part.parameters(recurse=False))):
        return

    def walk(parent: nn.Module, prefix: str, inherited: bool) -> Iterator[tuple[str, bool]]:
        for name, part in parent.named_children():
            is_chosen = module.training or not inherited or _is_frozen(part)
            training = part.training or not is_chosen
            if training != inherited:
                yield prefix + name, training
            yield from walk(part, f"{prefix}{name}.", training)

    yield from walk(module, "", True)


def _is_frozen(module: nn.Module) -> bool:
    flags = [value.requires_grad for value in module.parameters()]
    return bool(flags) and not any(flags)
