"""Named parts of a model."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from fedsim.core.errors import InputError, abridge
from fedsim.training.model import Model


@dataclass(frozen=True, init=False)
class Part:
    """Some of a model's trainable parameters and buffers. `~part` is all the others.

    Each of `layers` is a class of layer, or a pattern such as "fc" or "layer4.*.bn?", which
    matches the name of a tensor or of a module that holds it. "a|b" matches what either does.
    `Part()` is empty.
    """

    _layers: tuple[str | type[nn.Module], ...]
    _is_head: bool
    _is_inverted: bool

    def __init__(self, *layers: str | type[nn.Module]) -> None:
        for layer in layers:
            if not (isinstance(layer, str) or nn.Module in getattr(layer, "__mro__", ())):
                raise TypeError(f"a Part takes patterns and classes of layer, and got {layer!r}")
        vars(self).update(_layers=layers, _is_head=False, _is_inverted=False)

    @staticmethod
    def head() -> "Part":
        """The dense or convolutional layer that a forward pass calls last, if there is one."""
        return Part()._with(_is_head=True)

    def __invert__(self) -> "Part":
        return self._with(_is_inverted=not self._is_inverted)

    def _with(self, **changes: bool) -> "Part":
        changed = Part()
        vars(changed).update(vars(self) | changes)
        return changed


def has_patterns(part: Part) -> bool:
    return any(isinstance(layer, str) for layer in part._layers)


def names_in(part: Part, model: Model) -> frozenset[str]:
    """Of the layout's tensors. A tied one is in the part if any of its uses is."""
    if not isinstance(part, Part):
        raise TypeError(f"a part of the model must be a fedsim.Part, and is {part!r}")
    module, layout = model.module, model.layout
    found: set[int] = set()
    for layer in part._layers:
        if isinstance(layer, str):
            found |= _matching(layer, module)
        else:
            found.update(*(_tensors(m) for m in module.modules() if isinstance(m, layer)))
    if part._is_head and model.traits.head is not None:
        found |= _tensors(module.get_submodule(model.traits.head))
    return frozenset(
        name
        for name in layout.parameters.names + layout.buffer_names
        if (id(model.with_loss.tensor(name)) in found) != part._is_inverted
    )


def name_matches(name: str, pattern: str) -> bool:
    """Whether the pattern matches a tensor's name, or that of a module which holds it."""
    return any(
        fnmatchcase(name, one) or fnmatchcase(name, f"{one}.*") for one in pattern.split("|")
    )


def _tensors(module: nn.Module) -> set[int]:
    return {*map(id, module.parameters()), *map(id, module.buffers())}


def _matching(pattern: str, module: nn.Module) -> set[int]:
    listings = module.named_parameters, module.named_buffers
    named = [entry for listing in listings for entry in listing(remove_duplicate=False)]
    if not (found := {id(value) for name, value in named if name_matches(name, pattern)}):
        layers = dict.fromkeys(name.rpartition(".")[0] or name for name, _ in named)
        remedy = "Set model.lora" if "lora" in pattern else "Name some of those"
        raise InputError(
            f"strategy: the pattern '{pattern}' matches nothing in the model. Its layers are "
            f"{abridge(layers, 15)}. {remedy}."
        )
    return found
