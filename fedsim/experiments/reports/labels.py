"""The names of metrics and costs, for people."""

import re
from typing import NamedTuple

_NAMES = {
    "local_loss": "Loss in local training",
    "backdoor_accuracy": "Backdoor success rate",
    "penalty": "Mean penalty",
    "payment": "Payment a round",
    "local_epochs": "Local epochs a round",
    "client_seconds": "Mean simulated seconds of a client",
    "simulated_seconds": "Simulated seconds a round",
    "clients_accuracy": "Clients' mean accuracy",
}


def metric_label(metric: str) -> str:
    metric = re.sub(r"^(personal_\w+?)_(mean|worst_tenth)$", r"\1,_\2", metric)
    text = metric.replace("_", " ").replace("rmse", "RMSE").replace("own ", "own models' ")
    text = re.sub(r"\b(auc|f1)\b", lambda found: found[1].upper(), text)
    return _NAMES.get(metric, text[:1].upper() + text[1:])


class Cost(NamedTuple):
    """Something that a run spends, and that curves can be drawn against."""

    name: str
    label: str
    keys: tuple[str, ...]
    unit: float = 1


ROUNDS = Cost("rounds", "Round", ())
WORK = Cost("work", "Local work (millions of sample gradients)", ("gradient_evaluations",), 1e6)
BYTES = Cost("bytes", "Megabytes up and down", ("bytes_up", "bytes_down"), 1e6)
UPLOAD = Cost("upload", "Megabytes up", ("bytes_up",), 1e6)
TIME = Cost("time", "Simulated seconds", ("simulated_seconds",))
