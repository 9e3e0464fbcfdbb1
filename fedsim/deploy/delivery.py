"""Sending a completed run's model to its devices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from fedsim.core.randomness import Integers
from fedsim.deploy.finished_model import KIND
from fedsim.deploy.remote_nodes import accepted_tokens
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.checkpoint import Checkpoints
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.stored_run import open_run
from fedsim.federation.messages import Assignment, Broadcast, CommitTokens, to_record
from fedsim.federation.rounds import DropReason


@dataclass(frozen=True)
class Delivery:
    """An exchange. A device works its personal model out itself, and keeps it."""

    common: RecordDict
    instruct: Callable[[Integers], tuple[Broadcast, Assignment]] | None
    """None if the server's model serves every device."""
    tokens: Integers

    @classmethod
    def of(cls, experiment: Experiment, folder: RunFolder) -> "Delivery":
        weights = open_run(folder.path).final_weights()
        population = len(experiment.plan.federation.sizes)
        about = {
            "name": folder.path.name,
            "rounds": folder.read_summary()["rounds"],
            "frozen": weights.frozen_checksum or "",
        }
        common = RecordDict({"model": to_record(weights.tensors), "about": ConfigRecord(about)})
        models = experiment.coordinator.client_models
        checkpoints = Checkpoints(folder, population, can_fall_back=False)
        state = checkpoints.server() or experiment.initial
        tokens = accepted_tokens(checkpoints.clients(), population)
        is_personal = models.layout.parameters.names + models.layout.buffer_names
        return cls(common, partial(models.instruct, state) if is_personal else None, tokens)

    def message_for(self, client: int) -> tuple[str, RecordDict]:
        content = RecordDict()
        if self.instruct is not None:
            broadcast, assignment = self.instruct(np.array([client]))
            content = assignment.to_content(broadcast.to_record())
            content["tokens"] = CommitTokens(0, int(self.tokens[client])).to_record()
        content.update(self.common)
        return KIND, content

    def receive(self, client: int, content: RecordDict) -> DropReason | None:
        return None

    def has_enough(self) -> bool:
        return True
