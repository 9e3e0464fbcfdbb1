"""Cases from a run folder."""

import hashlib
import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec
from fedsim.experiments.runs.migrations import in_todays_layout
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.runs.trust import NO_CONSENT, Consent
from fedsim.federation.stages.compression.codecs import codec_of
from fedsim.federation.stages.recording.store import truth_path, update_path
from fedsim.models.assembly import assemble_without_data
from fedsim.training.layout import Buffers
from fedsim.training.model import Model
from fedsim.training.objective import Pull, Terms
from fedsim.training.settings import ClientSettings

from ..client.dropout import switch_off
from ..results import Origin
from .case import Case, sorted_labels
from .observation import Observation
from .reference import read_reference
from .space import InputSpace

logger = logging.getLogger(__name__)

_RERUN = "Run the scenario again."


class RecordedRun:
    """A run folder, and the model that all its cases share.

    `live` may replace the `model` or the `loss`, with an object or a "file.py:function".
    """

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
            self._dropout = switch_off(self._model.module)
            tokenizer = self._scenario.model.tokenizer() if self._spec.text_length else None
            self.space = InputSpace(self._spec, self._model.layout.dtype, tokenizer)
            self.reference = read_reference(folder.path, self.space)

    def model_at(self, weights: Path) -> Model:
        scenario, start = self._scenario, self._run.weights(weights, _RERUN)
        return assemble_without_data(
            scenario.model, scenario.loss, self._spec, scenario.seed, start
        ).model

    def has_truth(self, round: int, client: int) -> bool:
        return truth_path(self.folder.path, round, client).exists()

    def truth(self, round: int, client: int) -> Samples | None:
        return truth_of(self.folder.path, round, client, self.space)

    def case(self, round: int, client: int) -> Case:
        folder, path = self.folder, update_path(self.folder.path, round, client)
        with folder.reading():
            view, truth = self._observation(load_tensors(path, _RERUN)), self.truth(round, client)
            origin: Origin = {
                "run": str(folder.path),
                "update_sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
                "round": round,
                "client": client,
                "strategy": self._document["strategy"]["name"],
            }
        if client < len(sites := folder.sites()):
            origin["site"] = sites[client]
        labels = None if truth is None else sorted_labels(truth.targets)
        name = f"round-{round}-client-{client}"
        return Case((view,), origin, folder.attacks / name, truth, labels, self.reference)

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
            dropout=self._dropout,
            defence=", and ".join(defences) or None,
        )


def truth_of(run: Path, round: int, client: int, space: InputSpace) -> Samples | None:
    if not (path := truth_path(run, round, client)).exists():
        return None
    stored = load_tensors(path, "Delete it, and the attack will go unscored.")
    return Samples(space.from_model(stored["inputs"]), stored["labels"])


def _require_plain_samples(spec: DataSpec, path: Path) -> None:
    if spec.kind == "objective":
        raise InputError(
            f"{path} minimised an analytic objective, which has no samples to recover."
        )
    if not (spec.is_plain or spec.kind == "tokens" or spec.text_length):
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
