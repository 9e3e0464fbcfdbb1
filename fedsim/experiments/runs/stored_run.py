"""`open_run`: the one way from a run's folder to its scenario, its data's meaning and its model."""

import copy
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from fedsim.core.errors import InputError, abridge, suggest
from fedsim.core.randomness import seeded
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.private_checksum import is_same_data
from fedsim.data.spec import DataSpec
from fedsim.experiments.run_folder import NOT_PRIVATE, RunFolder
from fedsim.experiments.runs import migrations
from fedsim.experiments.runs.client_models import read_client_model
from fedsim.experiments.runs.experiment import Beginning, split_data
from fedsim.experiments.runs.fingerprints import LIVE_KEYS, Fingerprints
from fedsim.experiments.runs.relocation import relocated
from fedsim.experiments.runs.trust import NO_CONSENT, Consent, require_trust
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import Scenario, check_scenario
from fedsim.models.stored_weights import StoredWeights, load_weights
from fedsim.training.module_with_loss import is_of_loss

logger = logging.getLogger(__name__)

Client = int | str
"""A client's number, or its site's name."""


def open_run(path: Path, consent: Consent = NO_CONSENT) -> "StoredRun":
    """A run of any release, read as one of today's."""
    folder = RunFolder.existing(path)
    return StoredRun(folder, folder.read_json(folder.manifest), consent)


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    manifest: dict[str, Any]
    consent: Consent

    @cached_property
    def document(self) -> dict[str, Any]:
        """The scenario as it is stored, naming its files where they are now. Nothing is loaded."""
        with self.folder.reading():
            return relocated(self.folder.read_scenario(), self.folder)

    @cached_property
    def earlier_defaults(self) -> dict[str, Any]:
        """By key, the values that the run goes on with, unless its scenario has others."""
        with self.folder.reading():
            return migrations.earlier_defaults(self.manifest, self.document)

    @cached_property
    def spec(self) -> DataSpec:
        spec = self.folder.read_spec()
        with self.folder.reading():
            return migrations.with_notation(spec, self.folder.read_scenario()["data"])

    def restore_defaults(self, draft: Draft) -> None:
        """Make a draft of this run's scenario mean what it meant when the run began."""
        for key, value in self.earlier_defaults.items():
            section, option = key.split(".")
            if option not in draft.values.get(section, {}):
                draft.override(key, value)

    def beginning(self) -> Beginning:
        weights = self.weights(self.folder.start, "Restore it from a copy, or start a new run.")
        return Beginning(weights, self.spec, not migrations.is_of_earlier_release(self.manifest))

    def began_with(self, scenario: Scenario, checksum: Callable[[], str]) -> bool:
        """Whether the scenario's data is that of the run. `checksum` gives that data's.

        An earlier release fitted other specifications, so its runs read the data to their own.
        """
        stored = self.manifest.get("data_checksum")
        if not migrations.is_of_earlier_release(self.manifest):
            return is_same_data(checksum(), stored)
        data, owners, _ = split_data(scenario, self.spec, fits_in_public=False)
        return stored in (data.checksum(owners), migrations.checksum_in_format_1(data, owners))

    def weights(self, file: Path, remedy: str) -> StoredWeights:
        with self.folder.reading():
            checksum = self.manifest.get("frozen", {}).get("sha256")
        return StoredWeights(load_tensors(file, remedy), checksum)

    def final_weights(self, client: Client | None = None) -> StoredWeights:
        """Those of the server's model, or of the model that serves this client."""
        if not self.folder.model.exists():
            raise InputError(
                f"{self.folder.path} holds no model yet. Finish the run with `fedsim resume`."
            )
        shared = self.weights(self.folder.model, "`fedsim resume` writes it again.")
        client = self.manifest.get("default_client") if client is None else client  # on a device
        own = {} if client is None else read_client_model(self.folder, self._number_of(client))
        own = {name: value for name, value in own.items() if not is_of_loss(name)}
        return shared._replace(own=own)

    def model_scenario(self, given: dict[str, Any], with_loss: bool = True) -> Scenario:
        """The run's `[model]` and seed, loaded, which may run the user's code.

        `given` may replace the "model", by an object or a "file.py:function", and the "loss".
        """
        with self.folder.reading():
            section = {k: v for k, v in self.document["model"].items() if k != "loss" or with_loss}
            values = {"seed": self.document["seed"], "model": copy.deepcopy(section)}
        draft, live = Draft(values, "model", self.folder.scenario), dict(given)
        if isinstance(live.get("model"), str):
            draft.override("model.name", live.pop("model"))
        unused = {"model.metrics", "model.start_from", *(LIVE_KEYS[argument] for argument in given)}
        require_trust(self.document, draft, self.consent, replaced=unused)
        scenario = check_scenario(draft, live)
        used = {k: v for k, v in scenario.document["model"].items() if f"model.{k}" not in unused}
        with self.folder.reading():
            fingerprints = Fingerprints.of({"model": used})
            changed = fingerprints.changed_since(self.manifest, {"model": used})
        if changed and not self.consent.accept_changes:
            raise InputError(
                f"{abridge(changed)} changed since the run, so the model may not be the one that "
                "was trained. Undo that, or if the edit leaves the model as it was, give "
                "--accept-changes (accept_changes=True in Python)."
            )
        return scenario

    def module(self, client: Client | None = None) -> nn.Module:
        """The final module alone. It needs neither the run's loss nor a trial of training."""
        weights, scenario = self.final_weights(client), self.model_scenario({}, with_loss=False)
        source = scenario.model
        with seeded(scenario.seed, "model"):
            built = source.make(self.spec, weights.tensors)
            module = source.adapt(built, built.module) if source.lora else built.module
        load_weights(module, weights)
        self.mention_cautions(client)
        return module.eval()

    def require_model(self, name: str, command: str) -> "StoredRun":
        with self.folder.reading():
            trained = self.document["model"]["name"]
        if trained != name:
            raise InputError(
                f"{self.folder.path} trained the model '{trained}', and `fedsim {command}` takes a "
                f'run with model.name = "{name}".'
            )
        return self

    def cautions(self, client: Client | None) -> list[str]:
        """What anyone who uses the model must know of its run."""
        summary, found = self.folder.read_summary(), []
        with self.folder.reading():
            status, rounds = self.folder.status(), summary.get("rounds", 0)
            if self.document["server"].get("keep_best"):
                rounds = summary.get("best_round", rounds)
            if status == "diverged":
                found.append(f"The run diverged. This is its model after round {rounds}.")
            elif status != "completed":
                found.append(f"The run is not finished: its status is '{status}'.")
            if summary.get("privacy", {}).get("simulated"):
                found.append(f"The model is {NOT_PRIVATE}.")
            if client is None and (kept := self.manifest.get("kept")):
                found.append(
                    f"The clients kept {abridge(kept)}, so this module has their initial values. "
                    "For a trained model, name a client with client=."
                )
        return found

    def mention_cautions(self, client: Client | None) -> None:
        for caution in self.cautions(client):
            logger.warning("%s", caution)

    def _number_of(self, client: Client) -> int:
        """A text is a site's name if there is such a site."""
        sites = self.folder.sites()
        if isinstance(client, str) and client in sites:
            return sites.index(client)
        if str(client).isascii() and str(client).isdecimal():
            return int(client)
        known = suggest(str(client), sites) if sites else "Give its number, from 0."
        raise InputError(f"--client: {self.folder.path} has no client '{client}'. {known}")


def load_model(
    folder: str | os.PathLike[str],
    *,
    client: Client | None = None,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> nn.Module:
    """A run's final module, in evaluation mode. It takes inputs scaled as in `run.json`.

    Args:
        folder: A run folder. If the run used a model file of your own, that file is run.
        client: A client's number or its site's name, for the model that serves that client.
        trust_code: Run the model's file although the run is somebody else's.
        accept_changes: Build the model although its file was edited after the run.
    """
    return open_run(Path(folder).expanduser(), Consent(trust_code, accept_changes)).module(client)
