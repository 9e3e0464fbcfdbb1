"""Checking what a device sent against what the server's own trial of the same round gives."""

import math
import re

from torch import Tensor

from fedsim.federation.messages import OWN_BUFFERS, Report, Scores
from fedsim.federation.server.round_log import SUMMED

MISSHAPEN, NOT_FINITE = "misshapen", "not finite"
_SPLITS = {"train", "validation", "test"}


def fault_in_report(
    report: Report, trial: Report, client: int, size: int, may_record: bool
) -> str | None:
    """`trial` is one client's report on made-up samples; `size` is what this one should report."""
    if (report.clients.tolist(), report.sizes.tolist()) != ([client], [size]):
        return MISSHAPEN
    kinds = [array.dtype.name for array in (report.clients, report.sizes, report.accepted)]
    if kinds != ["int64", "int64", "bool"] or report.accepted.shape != (1,):
        return MISSHAPEN
    own_record = re.compile(rf"(update|truth)/{client}/\w+")
    if not all(may_record and own_record.fullmatch(name) for name in report.attachments):
        return MISSHAPEN
    if _forms(report.logs) != _forms(trial.logs):
        return MISSHAPEN
    if not all(0 <= float(report.logs[name]) < math.inf for name in SUMMED):
        return NOT_FINITE
    if not report.accepted[0]:
        return None  # the device itself found its update not finite, and sent none
    sent, expected = _payload(report), _payload(trial)
    if _forms(sent) != _forms(expected):
        return MISSHAPEN
    for name, values in sent.items():
        allowed = ~expected[name].isfinite() if name.endswith(OWN_BUFFERS) else False
        if not (values.isfinite() | allowed).all():
            return NOT_FINITE
    return None


def fault_in_scores(scores: Scores, trial: dict[str, float]) -> str | None:
    for split, totals in scores.items():
        if split not in _SPLITS or totals.keys() != trial.keys() or not totals["count"] > 0:
            return MISSHAPEN
        if not all(map(math.isfinite, totals.values())):
            return NOT_FINITE
    return None


def _payload(report: Report) -> dict[str, Tensor]:
    parts = {"mean": report.means, "single": report.singles, "buffer": report.buffers._asdict()}
    return {f"{part}/{name}": value for part, own in parts.items() for name, value in own.items()}


def _forms(tensors: dict[str, Tensor]) -> dict[str, object]:
    return {name: (value.shape, value.dtype) for name, value in tensors.items()}
