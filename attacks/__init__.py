"""Attacks on recorded updates. `attack` and `infer_membership` are the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import attack
    from .membership.api import infer_membership

__all__ = ["attack", "infer_membership"]

_MODULES = {"attack": ".api", "infer_membership": ".membership.api"}


def __getattr__(name: str) -> Any:
    # Imported lazily, so that the command line can register its commands without PyTorch.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module 'fedsim.attacks' has no attribute {name!r}")
