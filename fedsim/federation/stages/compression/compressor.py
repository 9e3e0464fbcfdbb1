"""The stage that compresses what a strategy sends."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fedsim.core.tensor_groups import flatten, group
from fedsim.federation.messages import Assignment, Broadcast, Report
from fedsim.federation.plan import Plan
from fedsim.federation.rounds import Responses, Schedule
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.stages.base import (
    ClientHalf,
    Exchange,
    Outgoing,
    ServerHalf,
    Site,
    Stage,
    StageTerms,
    TrialRound,
)
from fedsim.federation.stages.compression.codecs import Codec
from fedsim.training.local_training import LocalTraining

logger = logging.getLogger(__name__)

_RESIDUAL, _CODE = "fedsim.residual.", "code"


@dataclass(frozen=True)
class Compression(Stage):
    """Acts on each message of the model's size; on one called "model", less the model sent."""

    codec: Codec

    def server_half(self, plan: Plan, scheduler: Scheduler, evaluator: Evaluator) -> ServerHalf:
        feedback = self.codec.error_feedback
        if feedback is None:
            # Without feedback, a server's sums of its clients' state would keep every error.
            strategy, start = plan.strategy, plan.federation.start.clone()
            feedback = bool(strategy.client_state(start) and strategy.server_state(plan.federation))
        return _Decoder(self.codec, feedback)

    def client_half(self, terms: StageTerms, site: Site) -> ClientHalf:
        return _Encoder(self.codec, tuple(terms["fed_back"]), on_wire=site.is_real)


@dataclass(frozen=True)
class _Encoder(ClientHalf):
    codec: Codec
    fed_back: tuple[str, ...]
    """The messages for which each client keeps a residual."""
    on_wire: bool
    """A device sends the code itself. A simulated node decodes it, to add its clients up."""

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


@dataclass
class _Decoder(ServerHalf):
    codec: Codec
    has_feedback: bool
    _codes_against_model: bool = False

    def terms(self, trial: TrialRound | None) -> StageTerms:
        coded = () if trial is None else trial.model_sized
        if trial is not None and not coded:
            logger.warning(
                "[compression] has no effect: the strategy sends nothing of the model's size and "
                "type."
            )
        self._codes_against_model = "model" in coded
        return {"fed_back": list(coded) if self.has_feedback else []}

    def notes(self) -> dict[str, str]:
        feedback = ", with error feedback" if self.has_feedback else ""
        return {"compression": f"of each update, by {self.codec.describe()}{feedback}"}

    def exchange(
        self,
        inner: Exchange,
        schedule: Schedule,
        nodes: Nodes,
        broadcast: Broadcast,
        assignment: Assignment,
    ) -> Responses:
        if self._codes_against_model:  # which the strategy itself may not need
            model = schedule.start.model.to(broadcast.parameters.dtype)
            broadcast = replace(broadcast, parameters=model)
        return inner(broadcast, assignment)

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
