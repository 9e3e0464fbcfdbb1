"""Writing what a run begins with, and keeping it up with files that move or change."""

import logging
from typing import Any

from fedsim.core.errors import InputError, abridge
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.disk_space import cannot_write
from fedsim.core.storage.formats import FORMAT
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.changes import changes_in
from fedsim.experiments.runs.client_models import describe_clients
from fedsim.experiments.runs.experiment import Experiment
from fedsim.experiments.runs.relocation import relative_paths
from fedsim.experiments.runs.trust import remember

logger = logging.getLogger(__name__)


def create_run(folder: RunFolder, experiment: Experiment, **more: Any) -> None:
    """`more` goes into the manifest."""
    assembled = experiment.assembled
    manifest = {
        "format": FORMAT,
        "name": experiment.scenario.name,
        "data_checksum": experiment.data_checksum,
        **vars(experiment.fingerprints),
        "relative_paths": relative_paths(experiment.scenario.document, folder.path),
        "data": experiment.spec.model_dump(mode="json"),
        "clients": describe_clients(experiment),
    }
    if any(name != str(client) for client, name in enumerate(experiment.sites)):
        manifest["sites"] = experiment.sites
    if assembled.frozen_checksum is not None:
        source = assembled.origin or experiment.scenario.document["model"]["name"]
        manifest["frozen"] = {"source": source, "sha256": assembled.frozen_checksum}
    plan = experiment.plan
    stays_on_devices = plan.on_devices and not plan.requirements.sends_buffers
    if plan.sharing.keeps or stays_on_devices:
        kept = plan.sharing.whole if stays_on_devices else plan.sharing.kept
        manifest["kept"] = [*kept.parameters.names, *kept.buffer_names]
    if (preprocess := assembled.model.task.call.preprocess) is not None:
        manifest["preprocessing"] = str(preprocess)
    try:
        _store_scenario(folder, experiment.scenario.document)
        save_tensors(folder.start, assembled.start())
        if words := experiment.spec.vocabulary[1:]:
            write_atomically(folder.vocabulary, "\n".join(words) + "\n")
        folder.write_json(folder.manifest, manifest | more)
    except OSError as error:
        folder.clear()
        raise InputError(cannot_write(folder.path, error)) from error


def record_files(folder: RunFolder, experiment: Experiment, round: int) -> None:
    """Keep run.json and scenario.toml up with what has moved, or was accepted as changed."""
    stored, document = folder.read_json(folder.manifest), experiment.scenario.document
    changed = changes_in(folder, experiment.scenario, experiment.fingerprints)
    with folder.reading():
        ways = stored.get("relative_paths", {}) | relative_paths(document, folder.path)
        manifest = stored | {"relative_paths": ways, "clients": describe_clients(experiment)}
        if changed:
            manifest = with_changes(manifest | vars(experiment.fingerprints), changed, round)
    if manifest != stored:
        folder.write_json(folder.manifest, manifest)
    _store_scenario(folder, document)


def with_changes(manifest: dict[str, Any], changed: list[str], round: int) -> dict[str, Any]:
    logger.warning("Going on, though %s changed since the run began.", abridge(changed))
    changes = [*manifest.get("changes", []), {"after_round": round, "files": changed}]
    return manifest | {"changes": changes}


def _store_scenario(folder: RunFolder, document: dict[str, Any]) -> None:
    remember(document, folder.path)
    folder.write_scenario(document)
