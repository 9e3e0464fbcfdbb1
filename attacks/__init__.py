"""Attacks on what a server sees of a run. The public names are those of `__all__`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import attack
    from .membership.api import infer_membership
    from .planting.api import plant
    from .results import AttackResult, MembershipResult, PlantingResult

__all__ = [
    "AttackResult",
    "MembershipResult",
    "PlantingResult",
    "attack",
    "infer_membership",
    "plant",
]

_MODULES = {"attack": ".api", "infer_membership": ".membership.api", "plant": ".planting.api"}


def __getattr__(name: str) -> Any:
    # Imported lazily, so that the command line can register its commands without PyTorch.
    if name in __all__:
        return getattr(import_module(_MODULES.get(name, ".results"), __name__), name)
    raise AttributeError(f"module 'fedsim.attacks' has no attribute {name!r}")
