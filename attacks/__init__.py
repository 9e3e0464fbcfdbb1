"""Reconstruction attacks on recorded updates. `attack` is the public name."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import attack

__all__ = ["attack"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that the command line can register `fedsim attack` without PyTorch.
    if name == "attack":
        from .api import attack

        return attack
    raise AttributeError(f"module 'fedsim.attacks' has no attribute {name!r}")
