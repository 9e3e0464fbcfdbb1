"""A round's line of metrics, from its nodes' reports."""

from typing import Any

import numpy as np
import torch

from fedsim.federation.messages import COUNTS_OF_WORK
from fedsim.federation.server.nodes import Answers

SUMMED = (*COUNTS_OF_WORK, "bytes_down", "bytes_up")


def summarise(answers: Answers, log_clients: bool, deadline: float) -> dict[str, Any]:
    """Work is summed over all who trained; other logs are averaged over those accepted."""
    reports = [report for report in answers.reports if len(report.clients)]
    row: dict[str, Any] = {"dropped": answers.dropped} if answers.dropped else {}
    if not reports:
        return row | {"cohort": 0} | dict.fromkeys(SUMMED, 0)
    clients = np.concatenate([report.clients for report in reports])
    order = np.argsort(clients)
    accepted = np.concatenate([report.accepted for report in reports])[order]
    logs = {
        name: torch.cat([report.logs[name] for report in reports]).numpy()[order]
        for name in reports[0].logs
    }
    row["cohort"] = len(clients)
    late = np.zeros(len(clients), np.bool_)
    if "client_seconds" in logs:
        late = logs.pop("late") > 0
        row["simulated_seconds"] = min(float(logs["client_seconds"].max()), deadline)
    if late.any():
        row["dropped"] = answers.dropped | {"late": clients[order][late].tolist()}
    for name, values in logs.items():
        if name in SUMMED:
            row[name] = _whole_if_possible(float(values.sum()))
        elif len(known := values[accepted & ~np.isnan(values)]):
            row[name] = float(known.mean())
    if not (accepted | late).all():
        row["rejected"] = clients[order][~(accepted | late)].tolist()
    if log_clients:
        columns = {name: values.tolist() for name, values in logs.items()}
        row["clients"] = {"id": clients[order].tolist(), **columns}
    return row


def _whole_if_possible(value: float) -> float:
    return int(value) if value.is_integer() else value
