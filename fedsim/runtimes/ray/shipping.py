"""Carrying the user's own Python code to actors on machines that do not have her files."""

import sys
from pathlib import Path
from types import ModuleType

from ray import cloudpickle

from fedsim.core.errors import blame_input
from fedsim.core.locations import is_users_file

# Actors have these installed, even where this process runs them from a source checkout.
_INSTALLED_EVERYWHERE = ("fedsim", "flwr", "numpy", "ray", "torch")


def pack(value: object) -> bytes:
    """`value` pickled with the code of every function and class of the user's that it uses.

    Only this process's own objects are pickled, and only its own actors unpickle them.
    """
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in already and _is_users_module(name, module)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        with blame_input(
            "runtime.kind: your model, loss or strategy cannot be sent to Ray's workers",
            "Keep open files, locks and the like out of it and of the globals that it uses.",
        ):
            return bytes(cloudpickle.dumps(value))
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_users_module(name: str, module: object) -> bool:
    if not isinstance(module, ModuleType) or name.partition(".")[0] in _INSTALLED_EVERYWHERE:
        return False
    file = vars(module).get("__file__")
    return vars(module).get("__name__") == name and bool(file) and is_users_file(Path(str(file)))
