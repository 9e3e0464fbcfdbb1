"""What a client masks, and how its named tensors lie in one vector of a ring.

A strategy's messages are narrow numbers, since they are nearly all of an upload. Buffers, the loss
and logs are few, and in the data's own units, which may be large; so they are wide.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.federation.messages import ENGINE_PREFIX, Report
from fedsim.federation.stages.base import Outgoing
from fedsim.federation.stages.secure.fixed_point import NARROW, WIDE, Residues, Ring

Shapes = dict[str, torch.Size]

_FLOATS, _LOG, _WORK = (f"{ENGINE_PREFIX}{name}" for name in ("floats", "log.", "work."))
_LOSS = "local_loss"
_OUT_OF_RANGE = f"{ENGINE_PREFIX}out_of_range"
_WIDE_BYTES = 16


def gathered(outgoing: Outgoing, sent_floats: Tensor) -> Outgoing:
    """With buffers and logs among the messages. An update out of range is marked, and not sent."""
    send = {name: rows.detach().double() for name, rows in outgoing.send.items()}
    if (floats := outgoing.floats) is not None and floats.numel():
        before = sent_floats.to(floats)
        send[_FLOATS] = torch.where(floats == before, 0, floats.double() - before)
    weights = torch.from_numpy(outgoing.weights)
    is_finite, fits = (torch.ones(len(weights), dtype=torch.bool) for _ in range(2))
    for name, rows in send.items():
        in_range = rows.abs() <= (WIDE if _is_wide(name) else NARROW).largest
        if not in_range.all():
            is_finite &= rows.isfinite().reshape(len(rows), -1).all(dim=1).cpu()
            fits &= in_range.reshape(len(rows), -1).all(dim=1).cpu()
            send[name] = rows.where(in_range, math.nan)  # for which the node leaves it out
    log, work = dict(outgoing.log), outgoing.work | {_OUT_OF_RANGE: is_finite & ~fits}
    for prefix, columns, names in ((_LOG, log, list(log)), (_WORK, work, work.keys() & {_LOSS})):
        for name in names:
            values = columns[name].detach().reshape(-1).to("cpu", torch.float64)
            known = values.abs() <= WIDE.largest
            # Their mean is not weighted, and leaves out those that are not known.
            send[prefix + name] = torch.stack([values.where(known, 0), known], 1) / weights[:, None]
            columns[name] = torch.full_like(values, math.nan)
    sizes = {n: _WIDE_BYTES * rows[0].numel() for n, rows in send.items() if _is_wide(n)}
    return replace(outgoing, send=send, log=log, work=work, floats=None, compressed=sizes)


def out_of_range(reports: Iterable[Report]) -> list[int]:
    """The clients that were rejected although their updates were finite."""
    marked = (
        report.clients[(report.work[_OUT_OF_RANGE] != 0).numpy() & ~(report.accepted | report.late)]
        for report in reports
        if _OUT_OF_RANGE in report.work
    )
    return sorted(client for clients in marked for client in clients.tolist())


def with_means(report: Report, means: dict[str, Tensor]) -> Report:
    """As if each of its clients had sent the cohort's means."""

    def filled(prefix: str, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        pairs = {name: means[prefix + name] for name in columns if prefix + name in means}
        return columns | {n: (a / b).expand_as(columns[n]) for n, (a, b) in pairs.items()}

    work = {name: column for name, column in report.work.items() if name != _OUT_OF_RANGE}
    return replace(
        report,
        means={name: mean for name, mean in means.items() if not _is_wide(name)},
        buffers=report.buffers._replace(floats=means.get(_FLOATS, report.buffers.floats)),
        logs=filled(_LOG, report.logs),
        work=filled(_WORK, work),
    )


class Payload:
    """The order of some tensors in a ring. Masked, a wide one has a last axis of two words."""

    def __init__(self, shapes: Shapes) -> None:
        order = sorted(shapes, key=lambda name: (_is_wide(name), name))
        self._shapes = {name: shapes[name] for name in order}
        wide = sum(shape.numel() for name, shape in shapes.items() if _is_wide(name))
        self.ring = Ring(sum(shape.numel() for shape in shapes.values()) - wide, wide)

    @classmethod
    def of_masked(cls, masked: dict[str, Tensor]) -> "Payload":
        return cls({n: v.shape[:-1] if _is_wide(n) else v.shape for n, v in masked.items()})

    def join(self, tensors: dict[str, Tensor]) -> NDArray[Any]:
        parts = [tensors[name].reshape(-1).numpy() for name in self._shapes]
        return np.concatenate([np.zeros(0, np.int64), *parts])

    def split(self, values: NDArray[np.float64]) -> dict[str, Tensor]:
        return _split(torch.from_numpy(values), self._shapes)

    def split_masked(self, residues: Residues) -> dict[str, Tensor]:
        shapes = {n: torch.Size([*s, 2]) if _is_wide(n) else s for n, s in self._shapes.items()}
        return _split(torch.from_numpy(residues), shapes)


def masked_sum(reports: Iterable[Report]) -> dict[str, Tensor]:
    sent = [report.means for report in reports if report.weight]
    payload = Payload.of_masked(sent[0] if sent else {})
    total = payload.ring.zeros()
    for masked in sent:
        payload.ring.add(total, payload.join(masked))
    return payload.split_masked(total)


def _is_wide(name: str) -> bool:
    return name.startswith(ENGINE_PREFIX)


def _split(flat: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    parts = flat.split([shape.numel() for shape in shapes.values()]) if shapes else ()
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
