"""A run's final model, from its folder alone."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedsim.core import user_code
from fedsim.core.errors import InputError
from fedsim.core.randomness import seeded
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.spec import DataSpec
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.fingerprints import mention_changed_files
from fedsim.experiments.runs.relocation import relocated
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.models.assembly import load_weights


@dataclass(frozen=True)
class SavedModel:
    folder: RunFolder
    section: dict[str, Any]
    """The scenario's `[model]`, less its loss."""
    spec: DataSpec

    @classmethod
    def of(cls, path: Path) -> "SavedModel":
        folder = RunFolder.existing(path)
        if not folder.model.exists():
            raise InputError(f"{path} holds no model yet. Finish the run with `fedsim resume`.")
        with folder.reading():
            section = relocated(folder.read_scenario(), folder)["model"]
            section.pop("loss", None)
        return cls(folder, section, folder.read_spec())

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
        state = load_tensors(self.folder.model, "`fedsim resume` writes it again.")
        with seeded(0, "model"):
            module = scenario.model.restore(self.spec, state)
        load_weights(module, state)
        module.eval()
        return module


def load_model(folder: str | os.PathLike[str]) -> nn.Module:
    """A run's final module, in evaluation mode. It takes inputs scaled as in `run.json`.

    If the run used a model file of your own, that file is run.
    """
    return SavedModel.of(Path(folder).expanduser()).module()
