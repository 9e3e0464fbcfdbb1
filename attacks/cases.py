"""A case to attack, from a run folder. The truth is kept apart from the observation."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedsim.core.errors import InputError, abridge
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.migrations import in_todays_layout
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.runs.trust import NO_CONSENT, Consent
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.stages.compression.codecs import codec_of
from fedsim.federation.stages.recording.store import recorded, truth_path, update_path
from fedsim.models.assembly import assemble_without_data
from fedsim.models.stored_weights import StoredWeights
from fedsim.training.layout import Buffers
from fedsim.training.model import Model
from fedsim.training.objective import Pull, Terms
from fedsim.training.settings import ClientSettings

from .observation import Observation
from .reference import Reference, read_reference
from .space import InputSpace

logger = logging.getLogger(__name__)

_RERUN = "Run the scenario again."


@dataclass(frozen=True)
class Case:
    view: Observation
    origin: dict[str, Any]
    default_folder: Path
    truth: Samples | None
    """The true samples, in the attack's input space. Only the scorer reads them."""
    labels: Tensor | None
    """The labels for `--labels known`, sorted so that they do not reveal the samples' order."""
    reference: Reference | None = None
    """For blind guesses and as non-members. No reconstruction reads it."""

    @property
    def source(self) -> str:
        """Which update this is, in words."""
        origin = self.origin
        if "clients" in origin:
            return f"the sum of {self.view.clients} clients' updates in round {origin['round']}"
        if "client" in origin:
            return f"the update of client {origin['client']} in round {origin['round']}"
        return "this update"


def rebuild_model(scenario: Scenario, spec: DataSpec, start: StoredWeights) -> Model:
    """The scenario's model at `start`, checked on dummy data."""
    model = assemble_without_data(scenario.model, scenario.loss, spec, scenario.seed, start).model
    for module in model.module.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d):
            module.p = 0.0  # the client's masks are unknown, and this is their mean
    return model


def sorted_labels(labels: Tensor) -> Tensor:
    return labels[labels.reshape(len(labels), -1)[:, 0].argsort()]


def recorded_case(
    path: Path,
    round: int | None,
    client: int | None,
    live: dict[str, Any],
    consent: Consent = NO_CONSENT,
) -> Case:
    """`live` may replace the `model` or the `loss`, with an object or a "file.py:function"."""
    updates = chosen_updates(path, round, client)
    if len(updates) > 1:
        raise InputError(f"{path} has several recorded updates. Choose from: {_flags(updates)}.")
    return RecordedRun(path, live, consent).case(*updates[0])


def chosen_updates(path: Path, round: int | None, client: int | None) -> list[tuple[int, int]]:
    everything = recorded(RunFolder.existing(path).path)
    if not everything:
        raise InputError(
            f"{path} has no recorded update. Run the scenario with a [record] section, as "
            "with --set 'record.clients=[0]' --set record.truth=true."
        )
    matching = [(r, c) for r, c in everything if round in (None, r) and client in (None, c)]
    if not matching:
        raise InputError(f"{path} has no such recorded update. Choose from: {_flags(everything)}.")
    return matching


class RecordedRun:
    """A run folder, and the model that all its cases share."""

    def __init__(self, path: Path, live: dict[str, Any], consent: Consent = NO_CONSENT) -> None:
        self._run = open_run(path, consent)
        self.folder = folder = self._run.folder
        with folder.reading():
            self._document = document = folder.read_scenario()
            self._spec = self._run.spec
            _require_plain_samples(self._spec, path)
            if document["data"].get("augment"):
                logger.warning(
                    "The client trained on augmented samples. The attack is scored against the "
                    "plain ones, and so understates what leaks."
                )
            self._scenario = self._run.model_scenario(live)
            self._model = self.model_at(folder.start)
            self.space = InputSpace(self._spec, self._model.layout.dtype)
            self.reference = read_reference(folder.path, self.space)

    def model_at(self, weights: Path) -> Model:
        return rebuild_model(self._scenario, self._spec, self._run.weights(weights, _RERUN))

    def has_truth(self, round: int, client: int) -> bool:
        return truth_path(self.folder.path, round, client).exists()

    def truth(self, round: int, client: int) -> Samples | None:
        if not self.has_truth(round, client):
            return None
        path = truth_path(self.folder.path, round, client)
        stored = load_tensors(path, "Delete it, and the attack will go unscored.")
        return Samples(self.space.from_model(stored["inputs"]), stored["labels"])

    def case(self, round: int, client: int) -> Case:
        folder, path = self.folder, update_path(self.folder.path, round, client)
        with folder.reading():
            view, truth = self._observation(load_tensors(path, _RERUN)), self.truth(round, client)
            origin = {
                "run": str(folder.path),
                "update_sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
                "round": round,
                "client": client,
                "strategy": self._document["strategy"]["name"],
            }
        labels = None if truth is None else sorted_labels(truth.targets)
        name = f"round-{round}-client-{client}"
        return Case(view, origin, folder.attacks / name, truth, labels, self.reference)

    def _observation(self, record: dict[str, Tensor]) -> Observation:
        document = self._document
        pull = Pull(record["anchor"], record["strength"]) if "anchor" in record else None
        privacy = self.folder.read_summary().get("privacy") or document.get("privacy")
        defences = [] if privacy is None else [_defence(privacy)]
        if codec := document.get("compression"):
            defences.append(codec_of(codec).describe())
        sent, trained = (
            in_todays_layout(
                Buffers(record[name], record["integers"]), self._model.layout, self._model
            )
            for name in ("floats", "end_floats")
        )
        return Observation(
            model=self._model,
            space=self.space,
            start=record["start"],
            end=record["end"],
            buffers=sent,
            end_floats=trained.floats,
            samples=int(record["samples"]),
            steps=int(record["steps"]),
            settings=ClientSettings(**document["client"] | {"lr": float(record["lr"])}),
            terms=Terms(pull, record.get("linear")),
            defence=", and ".join(defences) or None,
        )


def _require_plain_samples(spec: DataSpec, path: Path) -> None:
    if spec.kind == "objective":
        raise InputError(
            f"{path} minimised an analytic objective, which has no samples to recover."
        )
    if not spec.is_plain:
        raise InputError(
            f"{path} has samples with several inputs, of different shapes, or with a target for "
            "each position, which the attacks do not recover. Attack a run on other data."
        )


def _defence(privacy: dict[str, Any]) -> str:
    clipping = f"clipping to {privacy['clip_norm']:g}"
    noise = f"noise of multiplier {privacy.get('noise_multiplier', 'unknown')}"
    if privacy.get("unit") == "sample":
        return f"DP-SGD, with each sample's gradient under {clipping}, and {noise}"
    if privacy["noise_at"] == "server":
        return f"{clipping}; noise at the server comes only afterwards"
    return f"{clipping} and {noise}"


def _flags(updates: list[tuple[int, int]]) -> str:
    return abridge(f"--round {round} --client {client}" for round, client in updates)
