"""Import paths that a release's tests and plug-ins used, and that lead to the moved modules."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "fedsim.options": "fedsim.core.options",
    "fedsim.scenario": "fedsim.experiments.scenario",
    "fedsim.scenario.sections": "fedsim.experiments.scenario.sections",
    "fedsim.storage": "fedsim.core.storage",
    "fedsim.storage.folder": "fedsim.experiments.run_folder",
}


class MovedModules:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])
