"""The stage that hands a chosen client's update to the server, one by one and as it was sent."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.core.tensor_groups import flatten
from fedsim.federation.cohort import Descent
from fedsim.federation.messages import TRUTH, UPDATE
from fedsim.federation.plan import Plan
from fedsim.federation.rounds import RoundResult
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.stages.base import (
    ClientHalf,
    Outgoing,
    ServerHalf,
    Site,
    Stage,
    StageTerms,
    TrialRound,
)
from fedsim.federation.stages.recording.reference import reference_samples
from fedsim.federation.stages.recording.settings import RecordSettings
from fedsim.federation.stages.recording.store import as_truth, reference_path, save_records
from fedsim.training.local_training import LocalTraining


@dataclass(frozen=True)
class Recording(Stage):
    """It comes late, so it sees the model after tampering, noise and compression."""

    settings: RecordSettings

    def server_half(self, plan: Plan, scheduler: Scheduler, evaluator: Evaluator) -> ServerHalf:
        if self.settings.truth and plan.spec.kind == "structured" and not plan.spec.text_length:
            raise InputError(
                "record.truth: only texts, and samples whose input is one tensor of one shape, "
                "can be kept. Set it to false."
            )
        chosen = self.settings.plan(plan.federation, scheduler.participants, plan.rounds)
        clients, truth = set().union(*chosen.values()), self.settings.truth
        reference = reference_samples(plan, evaluator.held_out, clients) if truth else {}
        return _Archive(chosen, truth, reference, plan.spec.text_length)

    def client_half(self, terms: StageTerms, site: Site) -> ClientHalf:
        truth = self.settings.truth and site.may_record_samples
        return _Recorder(recorded_clients(terms), truth, terms.get("text_length"))


def recorded_clients(terms: StageTerms) -> dict[int, set[int]]:
    """By round."""
    return {int(round): set(clients) for round, clients in terms.get("clients", {}).items()}


@dataclass
class _Archive(ServerHalf):
    chosen: dict[int, set[int]]
    truth: bool
    reference: dict[str, Tensor]
    text_length: int | None

    def terms(self, trial: TrialRound | None) -> StageTerms:
        clients = {str(round): sorted(own) for round, own in self.chosen.items()}
        return {"clients": clients, "text_length": self.text_length}

    def notes(self) -> dict[str, str]:
        count, first = sum(map(len, self.chosen.values())), min(self.chosen)
        truth = ", with the clients' samples" if self.truth else ""
        return {"recording": f"{count:,} update{'s' * (count > 1)} from round {first} on{truth}"}

    def open(self, folder: Path) -> None:
        self._folder = folder
        if self.reference and not (path := reference_path(folder)).exists():
            path.parent.mkdir(exist_ok=True)
            save_tensors(path, self.reference)

    def end_round(self, result: RoundResult) -> RoundResult:
        save_records(self._folder, result.schedule.round, result.responses.attachments)
        return result


@dataclass(frozen=True)
class _Recorder(ClientHalf):
    chosen: dict[int, set[int]]
    truth: bool
    text_length: int | None

    def after_descent(self, descent: Descent, result: Tensor) -> Tensor:
        training = descent.training
        if training.descents > 1 or descent.terms.penalty or not descent.can_be_replayed:
            raise InputError(
                "record: a strategy that trains twice a round, on part of the model, or with a "
                "penalty, loss, rule or loop of its own, sends no update that an attack could "
                "replay. Remove [record], or use only a pull and a linear term."
            )
        chosen = self.chosen.get(training.round, set())
        for row, client in enumerate(training.clients.tolist()):
            if client in chosen:
                parts = {f"{UPDATE}/{client}": self._update(descent, result, row)}
                if self.truth:
                    own = training.trainer.data.share(np.array([client])).samples.whole()
                    parts[f"{TRUTH}/{client}"] = as_truth(own, self.text_length)
                training.attachments |= flatten(**parts)
        return result

    def encode(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        """Only now is it settled whether buffers are withheld, and what compression leaves."""
        coded = next((n for n in ("delta", "step", "model") if n in outgoing.compressed), None)
        if outgoing.compressed and coded is None:
            raise InputError(
                "record: this strategy does not send its clients' step itself, so after "
                "compression there is none to record and attack. Remove [compression], or "
                "choose another strategy."
            )
        for row, client in enumerate(training.clients.tolist()):
            record, kept = f"{UPDATE}/{client}", outgoing.attachments
            if f"{record}/end" in kept:
                floats = (
                    kept[f"{record}/floats"] if outgoing.floats is None else outgoing.floats[row]
                )
                kept[f"{record}/end_floats"] = floats.clone()
                if coded is not None:
                    origin = 0 if coded == "model" else kept[f"{record}/start"]
                    kept[f"{record}/end"] = origin + outgoing.send[coded][row]
        return outgoing

    def _update(self, descent: Descent, result: Tensor, row: int) -> dict[str, Tensor]:
        training, rows = descent.training, np.array([row])
        terms, buffers = descent.terms.select(rows, descent.start), training.initial_buffers(rows)
        tensors = {"start": descent.start[rows], "end": result[rows], **buffers._asdict()}
        if terms.pull is not None:
            tensors |= {
                "anchor": terms.pull.toward,
                "strength": torch.as_tensor(terms.pull.strength),
            }
        if terms.linear is not None:
            tensors["linear"] = terms.linear
        return {name: value[0].clone() for name, value in tensors.items()} | {
            "samples": torch.tensor(training.sizes[row]),
            "steps": torch.tensor(training.work.steps[row]),
            "lr": torch.tensor(training.lr, dtype=torch.float64),
        }
