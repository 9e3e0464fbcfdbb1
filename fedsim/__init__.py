"""Federated learning simulation on Flower, Ray and PyTorch.

The names in `__all__` are the public Python API. They are imported on first use, so that the
command line starts without PyTorch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsim.core.errors import InputError, RunError
    from fedsim.experiments.api import resume, run
    from fedsim.experiments.flower_apps.hosting import run_flower
    from fedsim.experiments.reports.api import Report, report
    from fedsim.experiments.runs.result import Result
    from fedsim.experiments.runs.stored_run import load_model
    from fedsim.experiments.sweeps.api import sweep
    from fedsim.federation.cohort import Cohort
    from fedsim.federation.replies import Replies
    from fedsim.federation.strategy import Aggregate, Federation, Server, Strategy, Update
    from fedsim.federation.strategy_kinds import (
        AsyncStrategy,
        PartialStrategy,
        PersonalStrategy,
        SelectingStrategy,
    )
    from fedsim.training.batch_loss import LocalBatch
    from fedsim.training.gradient_rule import LocalStep
    from fedsim.training.objective import Pull
    from fedsim.training.parts import Part

__all__ = [
    "Aggregate",
    "AsyncStrategy",
    "Cohort",
    "Federation",
    "InputError",
    "LocalBatch",
    "LocalStep",
    "Part",
    "PartialStrategy",
    "PersonalStrategy",
    "Pull",
    "Replies",
    "Report",
    "Result",
    "RunError",
    "SelectingStrategy",
    "Server",
    "Strategy",
    "Update",
    "load_model",
    "report",
    "resume",
    "run",
    "run_flower",
    "sweep",
]

_HOMES = {
    "fedsim.experiments.api": ("resume", "run"),
    "fedsim.core.errors": ("InputError", "RunError"),
    "fedsim.federation.cohort": ("Cohort",),
    "fedsim.federation.replies": ("Replies",),
    "fedsim.federation.strategy": ("Aggregate", "Federation", "Server", "Strategy", "Update"),
    "fedsim.experiments.flower_apps.hosting": ("run_flower",),
    "fedsim.experiments.reports.api": ("Report", "report"),
    "fedsim.experiments.sweeps.api": ("sweep",),
    "fedsim.experiments.runs.result": ("Result",),
    "fedsim.experiments.runs.stored_run": ("load_model",),
    "fedsim.federation.strategy_kinds": (
        "AsyncStrategy",
        "PartialStrategy",
        "PersonalStrategy",
        "SelectingStrategy",
    ),
    "fedsim.training.batch_loss": ("LocalBatch",),
    "fedsim.training.gradient_rule": ("LocalStep",),
    "fedsim.training.objective": ("Pull",),
    "fedsim.training.parts": ("Part",),
}

# Flower reads these when it is imported, and calls home unless they are set.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'fedsim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
