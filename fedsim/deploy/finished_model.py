"""A completed run's model, as a run folder on a device."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from flwr.app import RecordDict

from fedsim.core.storage.atomic import atomic_folder
from fedsim.core.storage.documents import read_document
from fedsim.core.storage.formats import FORMAT
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.core.tensor_groups import group
from fedsim.deploy import device_experiment
from fedsim.deploy.participation import Participation
from fedsim.deploy.server_bundle import require_plain_name
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.trust import remember
from fedsim.federation.messages import Assignment, Broadcast, CommitTokens, from_record

logger = logging.getLogger(__name__)

KIND = "query.finished_model"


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
