"""The stage that compresses what a strategy sends."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fedsim.core.tensor_groups import flatten, group
from fedsim.federation.messages import Broadcast, Report
from fedsim.federation.stages.base import Outgoing, Stage, TrialRound
from fedsim.federation.stages.compression.codecs import Codec
from fedsim.federation.stages.context import StageContext
from fedsim.training.local_training import LocalTraining

logger = logging.getLogger(__name__)

_RESIDUAL, _CODE = "fedsim.residual.", "code"


def compression_stages(codec: Codec, context: StageContext) -> list[Stage]:
    strategy, federation = context.evaluator.strategy, context.evaluator.federation
    if not strategy._communicates():
        logger.warning("[compression] has no effect: under this strategy nothing is sent.")
        return []
    if codec.error_feedback is None:
        # Without feedback, a server's sums of its clients' state would keep every error.
        start = federation.start.clone()
        is_needed = strategy.client_state(start) and strategy.server_state(federation)
        codec = codec.model_copy(update={"error_feedback": bool(is_needed)})
    return [Compressor(codec)]


@dataclass(frozen=True)
class Compressor(Stage):
    """Acts on each message of the model's size; on one called "model", less the model sent."""

    codec: Codec
    fed_back: tuple[str, ...] = ()
    """The messages for which each client keeps a residual."""
    on_wire: bool = False
    """A device sends the code itself. A simulated node decodes it, to add its clients up."""

    def adapted(self, trial: TrialRound) -> Stage:
        if not trial.model_sized:
            logger.warning(
                "[compression] has no effect: the strategy sends nothing of the model's size and "
                "type."
            )
        return replace(self, fed_back=trial.model_sized if self.codec.error_feedback else ())

    def notes(self) -> dict[str, str]:
        feedback = ", with error feedback" if self.codec.error_feedback else ""
        return {"compression": f"of each update, by {self.codec.describe()}{feedback}"}

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {_RESIDUAL + name: torch.zeros_like(start) for name in self.fed_back}

    def encode(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        z = outgoing.model
        for name, rows in outgoing.send.items():
            if rows.shape[1:] != z.shape or rows.dtype != z.dtype:
                continue
            wanted = (rows - z if name == "model" else rows).detach().contiguous()
            uniform = partial(training.uniform, f"compress {name}")
            if name in self.fed_back:
                wanted = wanted + outgoing.state[_RESIDUAL + name]
                uniform = partial(torch.full_like, wanted, 0.5)
            code = self.codec.encode(wanted, uniform)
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

    def encode_report(self, report: Report, broadcast: Broadcast) -> Report:
        coded = _coded(report)
        means, singles = (
            {name: value for name, value in tensors.items() if name not in coded}
            for tensors in (report.means, report.singles)
        )
        return replace(report, means=means, singles=singles)

    def decode(self, report: Report, trial: Report, model: Tensor) -> Report:
        means, singles = dict(report.means), dict(report.singles)
        for name in _coded(report) & set(trial.means) if report.accepted.any() else ():
            code = self.codec.from_wire(group(report.attachments, f"{_CODE}/{name}"), model)
            (sent,) = self.codec.decode(code, model)
            means[name] = sent + model if name == "model" else sent
            singles |= {name: means[name][None]} if name in trial.singles else {}
        others = {n: v for n, v in report.attachments.items() if not n.startswith(f"{_CODE}/")}
        return replace(report, means=means, singles=singles, attachments=others)


def _coded(report: Report) -> set[str]:
    return {key.rpartition("/")[0] for key in group(report.attachments, _CODE)}
