"""Which way a metric is better. It is known for fedsim's own, and otherwise must be declared."""

import re
from collections.abc import Mapping
from typing import Literal

from fedsim.core.named_sets import BACKDOOR

Direction = Literal["higher", "lower"]

_HIGHER = ("accuracy", "auc", "f1")
_LOWER = (
    *("loss", "rmse", "gap", "perplexity", "largest_error", "pieces", "consensus_distance"),
    *("primal_residual", "dual_residual", "epsilon", "risk_relative_entropy", "risk_advantage"),
    *("seconds", "simulated_seconds", "client_seconds", "bytes_up", "bytes_down", "void_rounds"),
    *("local_epochs", "local_steps", "gradient_evaluations", "criterion_evaluations"),
)
_KNOWN: dict[str, Direction] = dict.fromkeys(_HIGHER, "higher")
_KNOWN.update(dict.fromkeys(_LOWER, "lower"))
_KNOWN |= {f"{BACKDOOR}_accuracy": "lower", f"{BACKDOOR}_loss": "higher"}  # for the defender
_MEASURED_ON = re.compile(
    r"(?:personal_(?:validation_)?(?P<each>.+?)(?:_mean|_worst_tenth)?"
    r"|(?:(?:own_)?(?:test|validation|train)|local|clients|worst_tenth)_(?P<pooled>.+)"
    r"|.+_(?P<named>accuracy|auc|f1|loss|rmse|perplexity))"
)


def measure_of(metric: str) -> str:
    """The name without the samples that it was measured on: "loss" for "own_test_loss"."""
    found = _MEASURED_ON.fullmatch(metric)
    return metric if found is None else found["each"] or found["pooled"] or found["named"]


def direction_of(metric: str, declared: Mapping[str, Direction] | None = None) -> Direction | None:
    """A declaration may name the metric, or its measure for all samples at once."""
    directions = (declared or {}, _KNOWN)
    names = (metric, measure_of(metric))
    return next((table[name] for table in directions for name in names if name in table), None)


def sign_of(direction: Direction) -> int:
    """The factor that makes larger better."""
    return 1 if direction == "higher" else -1
