"""A case to attack, from a run folder. The truth is kept apart from the observation."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedsim.core import user_code
from fedsim.core.errors import InputError, abridge
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.dataset import Dataset
from fedsim.data.remote import made_up_samples
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.runs.fingerprints import mention_changed_files
from fedsim.experiments.runs.relocation import relocated
from fedsim.experiments.runs.saved_model import stored_weights
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.federation.stages.compression.codecs import codec_of
from fedsim.federation.stages.recording.store import recorded, truth_path, update_path
from fedsim.models.assembly import assemble
from fedsim.models.stored_weights import StoredWeights
from fedsim.training.layout import Buffers
from fedsim.training.model import Model
from fedsim.training.objective import Pull, Terms
from fedsim.training.settings import ClientSettings

from .observation import Observation
from .space import InputSpace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    view: Observation
    origin: dict[str, Any]
    default_folder: Path
    truth: Samples | None
    """The true samples, in the attack's input space. Only the scorer reads them."""
    labels: Tensor | None
    """The labels for `--labels known`, sorted so that they do not reveal the samples' order."""


def rebuild_model(
    draft: Draft, spec: DataSpec, start: StoredWeights, live: dict[str, Any], format: int
) -> Model:
    """The model of a draft's `[model]` section at `start`, checked on dummy data."""
    if isinstance(live.get("model"), str):
        draft.override("model.name", live.pop("model"))
    user_code.announce(draft.values)
    scenario = check_scenario(draft, live)
    data = Dataset(spec, made_up_samples(spec), {}, None)
    model = assemble(scenario.model, scenario.loss, data, scenario.seed, start, format).model
    for module in model.module.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d):
            module.p = 0.0  # the client's masks are unknown, and this is their mean
    return model


def sorted_labels(labels: Tensor) -> Tensor:
    return labels[labels.reshape(len(labels), -1)[:, 0].argsort()]


def recorded_case(path: Path, round: int | None, client: int | None, live: dict[str, Any]) -> Case:
    """`live` may replace the `model` or the `loss`, with an object or a "file.py:function"."""
    folder = RunFolder.existing(path)
    with folder.reading():
        return _read_case(folder, *_choose(folder, round, client), live)


def _read_case(folder: RunFolder, round: int, client: int, live: dict[str, Any]) -> Case:
    document = relocated(folder.read_scenario(), folder)
    spec = folder.read_spec()
    if spec.kind == "objective":
        raise InputError(
            f"{folder.path} minimised an analytic objective, which has no samples to recover."
        )
    if not spec.is_plain:
        raise InputError(
            f"{folder.path} has samples with several inputs, of different shapes, or with a target "
            "for each position, which the attacks do not recover. Attack a run on other data."
        )
    if document["data"].get("augment"):
        logger.warning(
            "The client trained on augmented samples. The attack is scored against the plain ones, "
            "and so understates what leaks."
        )
    draft = Draft({key: document[key] for key in ("seed", "model")}, "model", folder.scenario)
    remedy = "Run the scenario again."
    model = rebuild_model(
        draft, spec, stored_weights(folder, folder.start, remedy), live, folder.format()
    )
    if "model" not in live:
        mention_changed_files(folder, draft.values)
    record = load_tensors(update_path(folder.path, round, client), remedy)
    pull = Pull(record["anchor"], record["strength"]) if "anchor" in record else None
    summary = folder.read_summary()
    privacy = summary.get("privacy") or document.get("privacy")
    defences = [] if privacy is None else [_defence(privacy)]
    if codec := document.get("compression"):
        defences.append(codec_of(codec).describe())
    view = Observation(
        model=model,
        space=InputSpace(spec, model.layout.dtype),
        start=record["start"],
        end=record["end"],
        buffers=Buffers(record["floats"], record["integers"]),
        end_floats=record["end_floats"],
        samples=int(record["samples"]),
        steps=int(record["steps"]),
        settings=ClientSettings(**document["client"] | {"lr": float(record["lr"])}),
        terms=Terms(pull, record.get("linear")),
        defence=", and ".join(defences) or None,
    )
    truth = None
    if (truth_file := truth_path(folder.path, round, client)).exists():
        stored = load_tensors(truth_file, "Delete it, and the attack will go unscored.")
        truth = Samples(view.space.from_model(stored["inputs"]), stored["labels"])
    origin = {
        "run": str(folder.path),
        "update_sha256": hashlib.sha256(
            update_path(folder.path, round, client).read_bytes()
        ).hexdigest(),
        "round": round,
        "client": client,
        "strategy": document["strategy"]["name"],
    }
    labels = None if truth is None else sorted_labels(truth.targets)
    return Case(view, origin, folder.attacks / f"round-{round}-client-{client}", truth, labels)


def _defence(privacy: dict[str, Any]) -> str:
    clipping = f"clipping to {privacy['clip_norm']:g}"
    if privacy["noise_at"] == "server":
        return f"{clipping}; noise at the server comes only afterwards"
    return f"{clipping} and noise of multiplier {privacy.get('noise_multiplier', 'unknown')}"


def _choose(folder: RunFolder, round: int | None, client: int | None) -> tuple[int, int]:
    everything = recorded(folder.path)
    if not everything:
        raise InputError(
            f"{folder.path} has no recorded update. Run the scenario with a [record] section, as "
            "with --set 'record.clients=[0]' --set record.truth=true."
        )
    matching = [(r, c) for r, c in everything if round in (None, r) and client in (None, c)]
    if len(matching) != 1:
        choices = abridge(f"--round {r} --client {c}" for r, c in matching or everything)
        problem = "several recorded updates" if matching else "no such recorded update"
        raise InputError(f"{folder.path} has {problem}. Choose from: {choices}.")
    return matching[0]
