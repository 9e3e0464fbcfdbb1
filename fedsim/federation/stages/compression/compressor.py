"""The stage that compresses what a strategy sends."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fedsim.core.tensor_groups import flatten, group
from fedsim.federation.messages import Report
from fedsim.federation.stages.base import Outgoing, Stage
from fedsim.federation.stages.compression.codecs import Codec
from fedsim.training.local_training import LocalTraining

_RESIDUAL, _CODE = "fedsim.residual.", "code"


@dataclass(frozen=True)
class Compressor(Stage):
    """Acts on each message of the model's size; on one called "model", less the model sent."""

    codec: Codec
    fed_back: tuple[str, ...] = ()
    """The messages for which each client keeps a residual."""
    on_wire: bool = False
    """A device sends the code itself. A simulated node decodes it, to add its clients up."""

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {_RESIDUAL + name: torch.zeros_like(start) for name in self.fed_back}

    def before_sending(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        z = outgoing.model
        for name, rows in outgoing.send.items():
            if rows.shape[1:] != z.shape or rows.dtype != z.dtype:
                continue
            wanted = (rows - z if name == "model" else rows).detach().contiguous()
            if name in self.fed_back:
                wanted = wanted + outgoing.state[_RESIDUAL + name]
            code = self.codec.encode(wanted, partial(training.uniform, f"compress {name}"))
            sent = self.codec.decode(code, z)
            if name in self.fed_back:
                outgoing.state[_RESIDUAL + name] = wanted - sent
            outgoing.send[name] = sent + z if name == "model" else sent
            outgoing.compressed[name] = self.codec.size(z)
            if self.on_wire:
                outgoing.attachments.update(
                    flatten(**{f"{_CODE}/{name}": self.codec.to_wire(code)})
                )
        return outgoing

    def before_replying(self, report: Report) -> Report:
        coded = _coded(report)
        means, singles = (
            {name: value for name, value in tensors.items() if name not in coded}
            for tensors in (report.means, report.singles)
        )
        return replace(report, means=means, singles=singles)

    def decoded(self, report: Report, trial: Report, z: Tensor) -> Report:
        """A device's report as if it had not been compressed. `trial` is such a report."""
        means, singles = dict(report.means), dict(report.singles)
        for name in _coded(report) & set(trial.means) if report.accepted.any() else ():
            code = self.codec.from_wire(group(report.attachments, f"{_CODE}/{name}"), z)
            (sent,) = self.codec.decode(code, z)
            means[name] = sent + z if name == "model" else sent
            singles |= {name: means[name][None]} if name in trial.singles else {}
        others = {n: v for n, v in report.attachments.items() if not n.startswith(f"{_CODE}/")}
        return replace(report, means=means, singles=singles, attachments=others)


def _coded(report: Report) -> set[str]:
    return {key.rpartition("/")[0] for key in group(report.attachments, _CODE)}
