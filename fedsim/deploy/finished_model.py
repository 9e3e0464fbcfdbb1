"""A completed run's model on its way to a device, and the run folder that it becomes there."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from fedsim.core.randomness import Integers
from fedsim.core.storage.atomic import atomic_folder
from fedsim.core.storage.documents import read_document
from fedsim.core.storage.formats import FORMAT
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.core.tensor_groups import group
from fedsim.deploy import device_experiment
from fedsim.deploy.participation import Participation
from fedsim.deploy.remote_nodes import accepted_tokens
from fedsim.deploy.server_bundle import require_plain_name
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.checkpoint import Checkpoints
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.runs.trust import remember
from fedsim.federation.messages import Assignment, Broadcast, CommitTokens, from_record, to_record
from fedsim.federation.rounds import DropReason

logger = logging.getLogger(__name__)

KIND = "query.finished_model"


@dataclass(frozen=True)
class Delivery:
    """The server's exchange. A device works its personal model out itself, and keeps it."""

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


def store(content: RecordDict, part: Participation, models: Path) -> None:
    """The code and the data specification are those of the trusted app, and not the message's."""
    about, node, scenario = content["about"], part.node, part.app.scenario
    require_plain_name(name := str(about["name"]))
    manifest = {"format": FORMAT, "name": name, "data": part.app.spec.model_dump(mode="json")}
    if about["frozen"]:
        source = scenario.document["model"]["name"]
        manifest["frozen"] = {"source": source, "sha256": str(about["frozen"])}
    own = {}
    if "tokens" in content:
        with node.states.as_if_accepted(CommitTokens.from_content(content).accepted):
            broadcast = Broadcast.from_content(content, node.trainer.device)
            own = group(node.client_models(broadcast, Assignment.from_content(content)), "model")
        manifest["default_client"] = 0
    shutil.rmtree(models / name, ignore_errors=True)  # of the same run, before it was resumed
    with atomic_folder(models / name) as path:
        folder = RunFolder(path)
        document = scenario.document | {"seed": part.terms.seed}
        device_experiment.write_scenario(replace(scenario, document=document), folder.scenario)
        save_tensors(folder.model, from_record(content, "model"))
        if own:
            save_tensors(folder.client_models, own)
        folder.write_json(folder.summary, {"status": "completed", "rounds": about["rounds"]})
        folder.write_json(folder.manifest, manifest)
    remember(read_document(RunFolder(models / name).scenario), models / name)
    logger.warning("The finished model is in %s.", models / name)
