"""A case from another framework: two checkpoints, described by a TOML file."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.options import Options
from fedsim.core.storage.text_files import read_text
from fedsim.data.samples import Samples, SampleStore
from fedsim.data.spec import DataSpec, Scaling
from fedsim.data.tokenized import for_language_model, tokenized
from fedsim.data.tokenizer import Tokenizer
from fedsim.experiments.runs.trust import Consent, require_trust
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario, validate_section
from fedsim.federation.stages.recording.store import as_truth
from fedsim.models.assembly import assemble_without_data
from fedsim.training.objective import Pull, Terms
from fedsim.training.settings import ClientSettings

from ..client.dropout import switch_off
from ..results import Origin
from .case import Case, sorted_labels
from .checkpoints import load_into, lora_section, read_tensors, rounding_caveat
from .observation import Observation
from .reference import Reference
from .space import InputSpace


class ExternalUpdate(Options):
    before: Path
    """The model that the client was sent."""
    after: Path
    """The model that it returned."""
    samples: PositiveInt
    """How many samples the client trained on."""
    input_shape: list[PositiveInt] | None = None
    """One sample's shape; for images, [channels, height, width]."""
    length: PositiveInt | None = None
    """In its place for a model with a tokeniser: the most tokens of a text."""
    classes: PositiveInt | None = None
    """How many classes there are. A language model has none."""
    mean: list[float] = [0.0]
    std: list[PositiveFloat] = [1.0]
    proximal_mu: NonNegativeFloat = 0.0
    labels: list[NonNegativeInt] | None = None
    truth: Path | None = None
    public: Path | None = None
    """Other samples from the same distribution, in the form of `truth`."""


def external_case(path: Path, live: dict[str, Any], consent: Consent) -> Case:
    draft = Draft.read(path)
    require_trust(draft.values, draft, consent)
    try:
        return _read(draft, path, live)
    except InputError as error:
        raise draft.locate(error) from error


def _read(draft: Draft, path: Path, live: dict[str, Any]) -> Case:
    given = dict(draft.values)
    sections = {name: given.pop(name, {}) for name in ("model", "client")}
    if "before" not in given or not all(isinstance(table, dict) for table in sections.values()):
        raise InputError(
            f"{path} describes no update: it needs `before`, `after`, [model] and [client]. To "
            "attack a scenario, run it with [record] and name its run folder."
        )
    about = validate_section(ExternalUpdate, "", given, draft)
    settings = validate_section(ClientSettings, "client", sections["client"], draft)
    before, after = read_tensors(about.before), read_tensors(about.after)
    lora = lora_section(about.after)
    draft.values = {"model": ({} if lora is None else {"lora": lora}) | sections["model"]}
    if isinstance(live.get("model"), str):
        draft.override("model.name", live.pop("model"))
    scenario = check_scenario(draft, live)
    tokenizer = scenario.model.tokenizer() if about.length else None
    spec = _spec(about, tokenizer)
    assembled = assemble_without_data(scenario.model, scenario.loss, spec, scenario.seed)
    model = assembled.model
    load_into(model.module, after, "after")
    end, returned = model.read()
    load_into(model.module, before, "before")
    start, buffers = model.read()
    batch = about.samples if settings.batch_size == "full" else settings.batch_size
    space = InputSpace(assembled.spec, model.layout.dtype, tokenizer)
    view = Observation(
        model=model,
        space=space,
        start=start,
        end=end,
        buffers=buffers,
        end_floats=returned.floats,
        samples=about.samples,
        steps=settings.steps or max(1, round(settings.epochs * math.ceil(about.samples / batch))),
        settings=settings,
        terms=Terms(Pull(start, about.proximal_mu) if about.proximal_mu else None),
        dropout=switch_off(model.module),
        assumed=_not_given(sections["client"], settings),
        rounding=rounding_caveat(start, end),
    )
    truth, public = (_samples(about, key, space) for key in ("truth", "public"))
    if truth is not None and len(truth) != about.samples:
        raise InputError(f"truth: it has {len(truth):,} samples. Give all {about.samples:,}.")
    origin: Origin = {"before": str(about.before), "after": str(about.after)}
    reference = public and Reference(public, torch.full((len(public),), -1), trained_on=False)
    labels = _labels(about, truth) if space.has_classes else None
    return Case((view,), origin, Path("attacks", path.stem), truth, labels, reference or None)


def _not_given(section: dict[str, Any], settings: ClientSettings) -> tuple[str, ...]:
    implied = {"epochs"} if settings.steps else set()
    implied |= set() if settings.optimizer == "sgd" else {"momentum"}
    return tuple(name for name in ClientSettings.model_fields if name not in {*section, *implied})


def _spec(about: ExternalUpdate, tokenizer: Tokenizer | None) -> DataSpec:
    if about.length:
        if tokenizer is None:
            raise InputError('length: it is for an "hf:" model with a tokeniser. Give input_shape.')
        return _encoded(["a"], about, tokenizer)[0].model_copy(update={"text_length": about.length})
    if not (about.input_shape and about.classes):
        raise InputError(
            "input_shape: give one sample's shape, and the number of `classes`. For a model with "
            "a tokeniser, give `length`."
        )
    shape = tuple(about.input_shape)
    if {len(about.mean), len(about.std)} - {1, shape[0]}:
        raise InputError("mean: give `mean` and `std` one number, or one for each channel.")
    return DataSpec(
        kind="image" if len(shape) == 3 and shape[0] in (1, 3) else "tensor",
        input_shape=shape,
        classes=tuple(map(str, range(about.classes))),
        input_scaling=Scaling(mean=tuple(about.mean), std=tuple(about.std)),
    )


def _encoded(
    texts: list[str], about: ExternalUpdate, tokenizer: Tokenizer
) -> tuple[DataSpec, SampleStore]:
    assert about.length is not None
    labels = np.zeros(len(texts), np.int64)
    if about.classes:
        classes = tuple(map(str, range(about.classes)))
        return tokenized(texts, labels, classes, tokenizer, about.length)
    if tokenizer.task is None:
        raise InputError('classes: give their number, or set model.task = "language-model".')
    return for_language_model(texts, None, labels, (), tokenizer, about.length)


def _samples(about: ExternalUpdate, key: str, space: InputSpace) -> Samples | None:
    if (path := getattr(about, key)) is None:
        return None
    if space.tokenizer is not None:
        if not (texts := [line for line in read_text(path).splitlines() if line.strip()]):
            raise InputError(f"{key}: {path} is empty. Give it a text on each line.")
        encoded = _encoded(texts, about, space.tokenizer)[1].whole()
        return Samples(*as_truth(encoded, about.length).values())
    stored, spec = read_tensors(path), space.spec
    inputs, labels = (stored.get(name, torch.empty(0)) for name in ("inputs", "labels"))
    if inputs.shape[1:] != spec.input_shape or labels.shape != inputs.shape[:1] or not len(labels):
        raise InputError(
            f"{key}: it must hold `inputs`, each of the shape {list(spec.input_shape)}, and one of "
            "`labels` for each."
        )
    if labels.min() < 0 or labels.max() >= len(spec.classes):
        raise InputError(f"{key}: its labels must lie from 0 to {len(spec.classes) - 1}.")
    inputs = inputs.to(space.dtype)
    if space.is_image and (inputs.min() < 0 or inputs.max() > 1):
        raise InputError(f"{key}: its images must lie in [0, 1]. Save them before normalising.")
    scaled = inputs if space.is_image else spec.input_scaling.apply(inputs, space.dtype)
    return Samples(scaled, labels.long())


def _labels(about: ExternalUpdate, truth: Samples | None) -> Tensor | None:
    if not about.labels:
        return None if truth is None or about.length else sorted_labels(truth.targets)
    if len(about.labels) != about.samples or max(about.labels) >= (about.classes or 0):
        raise InputError(f"labels: give {about.samples} labels, each below {about.classes}.")
    return sorted_labels(torch.tensor(about.labels))
