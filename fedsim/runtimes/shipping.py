"""Carrying the user's own Python code to workers that cannot import it."""

import io
import mmap
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from fedsim.core.errors import blame_input
from fedsim.core.locations import is_users_file
from fedsim.core.user_code import LOADED_PREFIX

# Workers have these installed, even where this process runs them from a source checkout.
INSTALLED_EVERYWHERE = ("flwr", "numpy", "ray", "torch")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """An array that is mapped from a file may be larger than the memory, and is mapped anew."""
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode == "r":
            order = "C" if value.flags.c_contiguous else "F"
            return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        return super().reducer_override(value)


def pack(value: object) -> bytes:
    """`value` pickled with the code of every function and class of the user's that it uses.

    Only this process's own objects are pickled, and only its own workers unpickle them.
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
            "runtime.kind: your model, loss, Dataset or strategy cannot be sent to Ray's workers",
            "Keep open files, locks and the like out of it and of the globals that it uses.",
        ):
            _Pickler(packed := io.BytesIO()).dump(value)
            return packed.getvalue()
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_users_module(name: str, module: object) -> bool:
    if not isinstance(module, ModuleType) or name.partition(".")[0] in INSTALLED_EVERYWHERE:
        return False
    file = vars(module).get("__file__")
    is_users = name.startswith(LOADED_PREFIX) or (bool(file) and is_users_file(Path(str(file))))
    return vars(module).get("__name__") == name and is_users
