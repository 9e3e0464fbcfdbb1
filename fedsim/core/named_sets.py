"""Named test sets. Each one's name begins those of its metrics, as in `rotated_accuracy`."""

import re
from collections.abc import Collection

BACKDOOR = "backdoor"
"""The set of triggered samples with the attacker's label. Its accuracy is the success rate."""
SERVER = "server"
"""The held-out samples that a strategy's server may use. They are no test set, and get no score."""

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
# The names of other splits, and the first words of other metrics.
_TAKEN = {
    *("train", "test", "validation", SERVER, "local", "personal"),
    *("own", "clients", "worst", "risk", "strategy"),
}


def can_name_a_set(name: object) -> bool:
    is_word = isinstance(name, str) and _NAME.fullmatch(name) is not None
    return is_word and str(name).partition("_")[0] not in _TAKEN


def named_scores(metrics: Collection[str]) -> list[str]:
    """Those of these metrics that are a named set's accuracy, error or perplexity."""
    sets = [metric.removesuffix("_loss") for metric in metrics if metric.endswith("_loss")]
    return [
        f"{name}_{measure}"
        for name in filter(can_name_a_set, sets)
        for measure in ("accuracy", "rmse", "perplexity")
        if f"{name}_{measure}" in metrics
    ]
