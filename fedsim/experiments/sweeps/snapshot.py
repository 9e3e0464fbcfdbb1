"""What a sweep holds fixed from its start, in a temporary folder that all its processes share.

Code and the other files that the scenario names are copied. Data is too large for that, so a run
whose data is not that of the runs before it is refused.
"""

import filecmp
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock

from fedsim.core import user_code, user_files
from fedsim.core.errors import InputError
from fedsim.core.options import dotted
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.disk_space import writing_to_scratch
from fedsim.core.storage.documents import read_document
from fedsim.data.private_checksum import is_same_data
from fedsim.experiments.runs.experiment import Experiment, split_data
from fedsim.experiments.runs.fingerprints import named_files
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import Scenario, check_scenario

logger = logging.getLogger(__name__)

_SPLIT_KEYS = ("seed", "data", "partition", "selection")


def split_of(document: dict[str, Any]) -> dict[str, Any]:
    """What decides the samples and their owners. A model with its own tokeniser does too."""
    split, model = {name: document[name] for name in _SPLIT_KEYS}, document["model"]
    if model["name"].startswith("hf:"):
        split["model"] = {key: model[key] for key in ("name", "task", "revision") if key in model}
    if "loss" in model:  # with any loss, targets of whole floats are not asked about
        split["model"] = split.get("model", {}) | {"loss": "mse"}
    if "start_from" in model:  # whose specification the data gets
        split["model"] = split.get("model", {}) | {"start_from": model["start_from"]}
    if "privacy" in document and document["privacy"].get("noise_multiplier") != 0:
        split["privacy"] = {"noise_multiplier": 1.0}  # any noise makes the specification public
    return split


def data_checksum(scenario: Scenario) -> str:
    data, owners, _ = split_data(scenario)
    return data.checksum(owners)


@dataclass(frozen=True)
class SweepInputs:
    folder: Path

    def add_files(self, document: dict[str, Any]) -> None:
        """Copy the files that the scenario names. Code is copied as it is imported."""
        with user_files.frozen_in(self.folder):
            for file in named_files(document).values():
                user_files.source_of(file)

    def prepare(self, scenario: Scenario, prepare: Callable[[Scenario], Experiment]) -> Experiment:
        """A file's copy is used only once it was edited, so that messages name the user's own."""
        edited = _edited_files(scenario)
        while True:
            experiment = prepare(_with_copies(edited, scenario))
            if (meanwhile := _edited_files(scenario)).keys() <= edited.keys():
                break
            edited |= meanwhile
        # A run that has begun is held to its own checksum.
        if not (experiment.has_begun or user_code.is_live(scenario.document["data"]["name"])):
            self._require_same_data(scenario.document, experiment.data_checksum)
        return experiment

    def record_data(self, document: dict[str, Any], checksum: str) -> None:
        path = self._record_path(document)
        with writing_to_scratch():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, tomli_w.dumps(split_of(document) | {"checksum": checksum}))

    def _require_same_data(self, document: dict[str, Any], checksum: str) -> None:
        """Checksums are of a split, so the first run of a new split reads an earlier one again."""
        own = self._record_path(document)
        with FileLock(self.folder / "data.lock"):
            earlier = own if own.exists() else next(own.parent.glob("*.toml"), None)
            if earlier is None:
                self.record_data(document, checksum)
                return
        split = read_document(earlier)
        before = split.pop("checksum")

        def read_again() -> str:
            with user_code.fresh_modules():
                return data_checksum(check_scenario(Draft.read(split), {}))

        now = checksum if earlier == own else read_again()
        if is_same_data(now, before):
            if earlier != own:
                self.record_data(document, checksum)
        elif read_again() == now:
            raise InputError(
                "The data has changed since the sweep began. Put it back and run the sweep again, "
                "or start one with another --out."
            )
        else:
            logger.warning(
                "The data is different each time that it is read, so the runs do not meet the same "
                "samples. Seed what draws it."
            )

    def _record_path(self, document: dict[str, Any]) -> Path:
        source = document["data"]["name"], document["data"].get("path")
        return self.folder / f"data-{_digest(source)}" / f"{_digest(split_of(document))}.toml"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _edited_files(scenario: Scenario) -> dict[str, Path]:
    """The frozen copy of each edited file, by key. Code is always imported from its copy."""
    values = dotted(scenario.document)
    filecmp.clear_cache()
    return {
        key: copy
        for key, path in named_files(scenario.document).items()
        for copy in [user_files.source_of(path)]
        if not user_code.is_reference(values[key])
        and not (path.is_file() and filecmp.cmp(path, copy, shallow=False))
    }


def _with_copies(copies: dict[str, Path], scenario: Scenario) -> Scenario:
    """Point the sections at the copies. The document still names the user's files."""
    for key, copy in copies.items():
        name, _, option = key.partition(".")
        section = scenario.plugins.get(name) or getattr(scenario, name)
        value = copy if isinstance(getattr(section, option, None), Path) else str(copy)
        changed: dict[str, Any] = {name: section.model_copy(update={option: value})}
        if name in scenario.plugins:
            changed = {"plugins": scenario.plugins | changed}
        scenario = replace(scenario, **changed)
    return scenario
