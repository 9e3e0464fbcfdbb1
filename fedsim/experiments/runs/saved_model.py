"""A run's final model, from its folder alone."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedsim.core import user_code
from fedsim.core.errors import InputError, abridge
from fedsim.core.randomness import seeded
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.spec import DataSpec
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.fingerprints import mention_changed_files
from fedsim.experiments.runs.relocation import relocated
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.models.stored_weights import StoredWeights, load_weights

logger = logging.getLogger(__name__)


def stored_weights(folder: RunFolder, file: Path, remedy: str) -> StoredWeights:
    with folder.reading():
        checksum = folder.read_json(folder.manifest).get("frozen", {}).get("sha256")
    return StoredWeights(load_tensors(file, remedy), checksum)


@dataclass(frozen=True)
class SavedModel:
    folder: RunFolder
    section: dict[str, Any]
    """The scenario's `[model]`, less its loss."""
    spec: DataSpec
    seed: int

    @classmethod
    def of(cls, path: Path) -> "SavedModel":
        folder = RunFolder.existing(path)
        if not folder.model.exists():
            raise InputError(f"{path} holds no model yet. Finish the run with `fedsim resume`.")
        with folder.reading():
            document = relocated(folder.read_scenario(), folder)
            section = {k: v for k, v in document["model"].items() if k != "loss"}
            return cls(folder, section, folder.read_spec(), document["seed"])

    def require(self, name: str, command: str) -> "SavedModel":
        if self.section["name"] != name:
            raise InputError(
                f"{self.folder.path} trained the model '{self.section['name']}', and `fedsim "
                f'{command}` takes a run with model.name = "{name}".'
            )
        return self

    def module(self) -> nn.Module:
        user_code.announce(self.section)
        draft = Draft({"model": self.section}, "model", self.folder.scenario)
        scenario = check_scenario(draft, {})
        mention_changed_files(self.folder, scenario.document)
        weights = stored_weights(self.folder, self.folder.model, "`fedsim resume` writes it again.")
        source = scenario.model
        with seeded(self.seed, "model"):
            built = source.make(self.spec, weights.tensors)
            module = source.adapt(built, built.module) if source.lora else built.module
        load_weights(module, weights)
        self.mention_kept_parts()
        module.eval()
        return module

    def mention_kept_parts(self) -> None:
        if kept := self.folder.read_json(self.folder.manifest).get("kept"):
            logger.warning(
                "The clients kept %s, so this module has their initial values. A simulation saves "
                "each client's in %s.",
                *(abridge(kept), self.folder.own_models.name),
            )


def load_model(folder: str | os.PathLike[str]) -> nn.Module:
    """A run's final module, in evaluation mode. It takes inputs scaled as in `run.json`.

    If the run used a model file of your own, that file is run.
    """
    return SavedModel.of(Path(folder).expanduser()).module()
