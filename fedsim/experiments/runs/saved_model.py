"""A run's final model, from its folder alone."""

import copy
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedsim.core.errors import InputError, abridge
from fedsim.core.randomness import seeded
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.spec import DataSpec
from fedsim.experiments.run_folder import NOT_PRIVATE, RunFolder
from fedsim.experiments.runs.fingerprints import LIVE_KEYS, Fingerprints
from fedsim.experiments.runs.relocation import relocated
from fedsim.experiments.runs.trust import Consent, require_trust
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import Scenario, check_scenario
from fedsim.models.stored_weights import StoredWeights, load_weights

logger = logging.getLogger(__name__)


def stored_weights(folder: RunFolder, file: Path, remedy: str) -> StoredWeights:
    with folder.reading():
        checksum = folder.read_json(folder.manifest).get("frozen", {}).get("sha256")
    return StoredWeights(load_tensors(file, remedy), checksum)


def model_scenario(
    folder: RunFolder, consent: Consent, given: dict[str, Any], with_loss: bool = True
) -> Scenario:
    """The run's `[model]` and seed, loaded. Every command that rebuilds a model begins here.

    `given` may replace the "model", by an object or a "file.py:function", and the "loss".
    """
    with folder.reading():
        stored = relocated(folder.read_scenario(), folder)
        section = {k: v for k, v in stored["model"].items() if k != "loss" or with_loss}
        values = {"seed": stored["seed"], "model": copy.deepcopy(section)}
    draft, live = Draft(values, "model", folder.scenario), dict(given)
    if isinstance(live.get("model"), str):
        draft.override("model.name", live.pop("model"))
    unused = {"model.metrics", *(LIVE_KEYS[argument] for argument in given)}
    require_trust(stored, draft, consent, replaced=unused)
    scenario = check_scenario(draft, live)
    used = {k: v for k, v in scenario.document["model"].items() if f"model.{k}" not in unused}
    manifest = folder.read_json(folder.manifest)
    with folder.reading():
        changed = Fingerprints.of({"model": used}).changed_since(manifest, {"model": used})
    if changed and not consent.accept_changes:
        raise InputError(
            f"{abridge(changed)} changed since the run, so the model may not be the one that was "
            "trained. Undo that, or if the edit leaves the model as it was, give --accept-changes "
            "(accept_changes=True in Python)."
        )
    return scenario


@dataclass(frozen=True)
class SavedModel:
    folder: RunFolder
    name: str
    """The scenario's `model.name`."""
    spec: DataSpec
    consent: Consent

    @classmethod
    def of(cls, path: Path, consent: Consent) -> "SavedModel":
        folder = RunFolder.existing(path)
        if not folder.model.exists():
            raise InputError(f"{path} holds no model yet. Finish the run with `fedsim resume`.")
        with folder.reading():
            return cls(folder, folder.read_scenario()["model"]["name"], folder.read_spec(), consent)

    def require(self, name: str, command: str) -> "SavedModel":
        if self.name != name:
            raise InputError(
                f"{self.folder.path} trained the model '{self.name}', and `fedsim "
                f'{command}` takes a run with model.name = "{name}".'
            )
        return self

    def module(self) -> nn.Module:
        scenario = model_scenario(self.folder, self.consent, {}, with_loss=False)
        weights = stored_weights(self.folder, self.folder.model, "`fedsim resume` writes it again.")
        source = scenario.model
        with seeded(scenario.seed, "model"):
            built = source.make(self.spec, weights.tensors)
            module = source.adapt(built, built.module) if source.lora else built.module
        load_weights(module, weights)
        self.mention_cautions()
        module.eval()
        return module

    def cautions(self) -> list[str]:
        """What anyone who uses this model must know of its run."""
        summary, found = self.folder.read_summary(), []
        with self.folder.reading():
            status, rounds = self.folder.status(), summary.get("rounds", 0)
            if status == "diverged":
                found.append(f"The run diverged. This is its model after round {rounds}.")
            elif status != "completed":
                found.append(f"The run is not finished: its status is '{status}'.")
            if summary.get("privacy", {}).get("simulated"):
                found.append(f"The model is {NOT_PRIVATE}.")
            if kept := self.folder.read_json(self.folder.manifest).get("kept"):
                found.append(
                    f"The clients kept {abridge(kept)}, so this module has their initial values. "
                    f"A simulation saves each client's in {self.folder.own_models.name}."
                )
        return found

    def mention_cautions(self) -> None:
        for caution in self.cautions():
            logger.warning("%s", caution)


def load_model(
    folder: str | os.PathLike[str], *, trust_code: bool = False, accept_changes: bool = False
) -> nn.Module:
    """A run's final module, in evaluation mode. It takes inputs scaled as in `run.json`.

    Args:
        folder: A run folder. If the run used a model file of your own, that file is run.
        trust_code: Run the model's file although the run is somebody else's.
        accept_changes: Build the model although its file was edited after the run.
    """
    consent = Consent(trust_code, accept_changes)
    return SavedModel.of(Path(folder).expanduser(), consent).module()
