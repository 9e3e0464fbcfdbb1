"""A case from another framework: two checkpoints, described by a TOML file."""

import math
import pickle
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.core.errors import InputError, abridge
from fedsim.core.options import Options
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec, Scaling
from fedsim.experiments.runs.trust import Consent, require_trust
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario, validate_section
from fedsim.models.stored_weights import StoredWeights
from fedsim.training.objective import Pull, Terms
from fedsim.training.settings import ClientSettings

from .cases import Case, rebuild_model, sorted_labels
from .observation import Observation
from .space import InputSpace


class ExternalUpdate(Options):
    before: Path
    """The model that the client was sent."""
    after: Path
    """The model that it returned."""
    input_shape: list[PositiveInt]
    """One sample's shape; for images, [channels, height, width]."""
    classes: PositiveInt
    """How many classes there are."""
    samples: PositiveInt
    """How many samples the client trained on."""
    mean: list[float] = [0.0]
    std: list[PositiveFloat] = [1.0]
    proximal_mu: NonNegativeFloat = 0.0
    labels: list[NonNegativeInt] | None = None
    truth: Path | None = None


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
    spec, before, after = _spec(about), _checkpoint(about.before), _checkpoint(about.after)
    draft.values = {"model": sections["model"]}
    if differing := [n for n in before if n not in after or after[n].shape != before[n].shape]:
        raise InputError(
            f"after: it lacks {abridge(differing)} as `before` has them. Use one model."
        )
    if isinstance(live.get("model"), str):
        draft.override("model.name", live.pop("model"))
    model = rebuild_model(check_scenario(draft, live), spec, StoredWeights(before))
    start, buffers = model.read()
    end = model.layout.parameters.join([after[name] for name in model.layout.parameters.names])
    floats = [after.get(name, model.with_loss.tensor(name)) for name in model.layout.floats.names]
    batch = about.samples if settings.batch_size == "full" else settings.batch_size
    view = Observation(
        model=model,
        space=InputSpace(spec, model.layout.dtype),
        start=start,
        end=end,
        buffers=buffers,
        end_floats=model.layout.floats.join(floats),
        samples=about.samples,
        steps=settings.steps or max(1, round(settings.epochs * math.ceil(about.samples / batch))),
        settings=settings,
        terms=Terms(Pull(start, about.proximal_mu) if about.proximal_mu else None),
    )
    truth = None if about.truth is None else _truth(about, model.layout.dtype)
    labels = torch.tensor(about.labels) if about.labels else truth.targets if truth else None
    if labels is not None and (len(labels) != about.samples or labels.max() >= about.classes):
        raise InputError(f"labels: give {about.samples} labels, each below {about.classes}.")
    origin = {"before": str(about.before), "after": str(about.after)}
    known = None if labels is None else sorted_labels(labels)
    return Case(view, origin, Path("attacks", path.stem), truth, known)


def _spec(about: ExternalUpdate) -> DataSpec:
    shape = tuple(about.input_shape)
    if not shape or {len(about.mean), len(about.std)} - {1, shape[0]}:
        raise InputError("mean: give `mean` and `std` one number, or one for each channel.")
    return DataSpec(
        kind="image" if len(shape) == 3 and shape[0] in (1, 3) else "tensor",
        input_shape=shape,
        classes=tuple(map(str, range(about.classes))),
        input_scaling=Scaling(mean=tuple(about.mean), std=tuple(about.std)),
    )


def _truth(about: ExternalUpdate, dtype: torch.dtype) -> Samples:
    assert about.truth is not None
    stored = _checkpoint(about.truth)
    shapes = {"inputs": (about.samples, *about.input_shape), "labels": (about.samples,)}
    if any(name not in stored or stored[name].shape != shape for name, shape in shapes.items()):
        raise InputError(f"truth: it must hold tensors of these shapes: {shapes}.")
    spec, inputs = _spec(about), stored["inputs"].to(dtype)
    if spec.kind == "image" and (inputs.min() < 0 or inputs.max() > 1):
        raise InputError("truth: its images must lie in [0, 1]. Save them before normalising.")
    scaled = inputs if spec.kind == "image" else spec.input_scaling.apply(inputs, dtype)
    return Samples(scaled, stored["labels"].long())


def _checkpoint(path: Path) -> dict[str, Tensor]:
    """Safetensors, or a PyTorch file read by the loader that admits nothing but tensors."""
    if path.suffix == ".safetensors" or not path.is_file():
        return load_tensors(path, "Save it again.")
    remedy = "Save the model's state_dict() alone, best as safetensors."
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"{path} is not a file of weights only. {remedy}") from error
    for wrapper in ("state_dict", "model_state_dict", "model"):
        state = state.get(wrapper, state) if isinstance(state, dict) else state
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{path} holds no state_dict. {remedy}")
    return state
