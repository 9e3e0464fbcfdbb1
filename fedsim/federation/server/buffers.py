"""How the clients' buffers, such as BatchNorm's statistics, become the server's.

They pass no server optimiser, whose step could make a variance negative.
"""

import numpy as np
import torch
from torch import Tensor

from fedsim.federation.messages import Report
from fedsim.federation.requirements import Requirements
from fedsim.federation.rounds import Responses
from fedsim.training.layout import Buffers


def merged_buffers(before: Buffers, responses: Responses, requirements: Requirements) -> Buffers:
    """Floats take the weighted mean and counters the largest value, or both take the median."""
    reports = [report for report in responses.reports if report.weight]
    if not reports or not any(map(len, before)):
        return before
    integers = torch.stack([report.buffers.integers for report in reports]).amax(dim=0)
    if not len(integers):  # the clients withheld them
        integers = before.integers
    elif requirements.buffer_rule == "median":
        integers = torch.cat([_rows_of_integers(report) for report in reports]).median(dim=0).values
    elif requirements.is_asynchronous:
        integers = integers.maximum(before.integers)
    change = responses.share * _change_of_floats(before.floats, reports, requirements)
    return Buffers((before.floats + change).to(before.floats.dtype), integers)


def each_clients_floats(responses: Responses) -> Tensor | None:
    """A row for each accepted client, ascending, if they sent theirs one by one."""
    reports = [r for r in responses.reports if r.weight and r.own_floats is not None]
    if not reports:
        return None
    order = np.concatenate([report.clients[report.accepted] for report in reports]).argsort()
    return _rows_of_floats(reports)[order]


def _change_of_floats(before: Tensor, reports: list[Report], requirements: Requirements) -> Tensor:
    weight = sum(report.weight for report in reports)
    if reports[0].own_floats is None:
        changes = [report.buffers.floats.double() * (report.weight / weight) for report in reports]
        return torch.stack(changes).sum(dim=0)
    rows = _rows_of_floats(reports)
    # An unchanged buffer may hold infinities, as an attention mask does.
    each = torch.where(rows == before, 0, rows - before).double()
    if requirements.buffer_rule == "median":
        return torch.from_numpy(np.median(each.numpy(), axis=0))
    sizes = np.concatenate([report.sizes[report.accepted] for report in reports])
    return torch.from_numpy(sizes / weight) @ each


def _rows_of_floats(reports: list[Report]) -> Tensor:
    return torch.cat([report.own_floats for report in reports if report.own_floats is not None])


def _rows_of_integers(report: Report) -> Tensor:
    return report.buffers.integers[None] if report.own_integers is None else report.own_integers
