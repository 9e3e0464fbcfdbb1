"""Checking what a device sent against what the server's own trial of the same round gives."""

import math
import re

import torch
from torch import Tensor

from fedsim.core.tensor_groups import group
from fedsim.federation.messages import SUMMED, ClientRows, Report, Scores
from fedsim.federation.rounds import DropReason

_SPLITS = {"train", "validation", "test"}


def fault_in_report(
    report: Report, trial: Report, client: int, size: int, may_record: bool
) -> DropReason | None:
    """`trial` is one client's report on made-up samples; `size` is what this one should report."""
    if (report.clients.tolist(), report.sizes.tolist()) != ([client], [size]):
        return DropReason.MISSHAPEN
    kinds = [array.dtype.name for array in (report.clients, report.sizes, report.accepted)]
    if report.late.dtype.name != "bool" or report.late.tolist() != [False]:
        return DropReason.MISSHAPEN
    if kinds != ["int64", "int64", "bool"] or report.accepted.shape != (1,):
        return DropReason.MISSHAPEN
    own_record = re.compile(rf"(update|truth)/{client}/\w+")
    if not all(may_record and own_record.fullmatch(name) for name in report.attachments):
        return DropReason.MISSHAPEN
    if (_forms(report.work), _forms(report.logs)) != (_forms(trial.work), _forms(trial.logs)):
        return DropReason.MISSHAPEN
    if not all(0 <= float(report.work[name]) < math.inf for name in SUMMED):
        return DropReason.NOT_FINITE
    if not report.accepted[0]:
        return None  # the device itself found its update not finite, and sent none
    sent, expected = _payload(report), _payload(trial)
    if _forms(sent) != _forms(expected):
        return DropReason.MISSHAPEN
    for name, values in sent.items():
        is_own = values is report.own_floats  # which may hold a mask's infinities
        if not (values.isfinite() | (~expected[name].isfinite() & is_own)).all():
            return DropReason.NOT_FINITE
    return None


def fault_in_scores(scores: Scores, trial: dict[str, float]) -> DropReason | None:
    for split, totals in scores.items():
        if split not in _SPLITS or totals.keys() != trial.keys() or not totals["count"] > 0:
            return DropReason.MISSHAPEN
        if not all(map(math.isfinite, totals.values())):
            return DropReason.NOT_FINITE
    return None


def fault_in_client_scores(scores: ClientRows, client: int, names: set[str]) -> DropReason | None:
    if scores["clients"].tolist() != [client] or scores["clients"].dtype != torch.int64:
        return DropReason.MISSHAPEN
    for split in {key.partition("/")[0] for key in scores} - {"clients"}:
        totals = group(scores, split)
        is_empty = totals.keys() == {"count"} and totals["count"].tolist() == [0]
        if split not in _SPLITS or not (is_empty or totals.keys() == names):
            return DropReason.MISSHAPEN
        if set(_forms(totals).values()) != {((1,), torch.float64)} or totals["count"] < 0:
            return DropReason.MISSHAPEN
        if not all(value.isfinite() for value in totals.values()):
            return DropReason.NOT_FINITE
    return None


def _payload(report: Report) -> dict[str, Tensor]:
    parts = {"mean": report.means, "single": report.singles, "buffer": report.buffers._asdict()}
    each = {"floats": report.own_floats, "integers": report.own_integers}
    parts["own"] = {name: rows for name, rows in each.items() if rows is not None}
    return {f"{part}/{name}": value for part, own in parts.items() for name, value in own.items()}


def _forms(tensors: dict[str, Tensor]) -> dict[str, object]:
    return {name: (value.shape, value.dtype) for name, value in tensors.items()}
