"""What kind of data some surveyed splits are."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.data.lazy.store import LazySamples
from fedsim.data.lazy.survey import Survey
from fedsim.data.samples import Collated, Samples, SampleStore
from fedsim.data.source import RawData
from fedsim.data.spec import DataSpec, InputForm, Kind, Scaling
from fedsim.data.spec import TaskName as TaskName
from fedsim.data.targets import MOST_CLASSES


def raw_data(splits: dict[str, Survey], task: TaskName | None = None) -> RawData:
    """From the surveys of "train", and of any other splits."""
    train, surveys = splits["train"], list(splits.values())
    has_classes = task == "classification" or not (task or train.first.targets.is_floating_point())
    spec = _with_targets(_input_spec(surveys), surveys, has_classes)
    stores = {name: _with_tidy_targets(survey.store, spec) for name, survey in splits.items()}
    for name, survey in splits.items():
        _require_alike(name, survey.first, train.first, spec)
    test, validation = stores.pop("test", None), stores.pop("validation", None)
    return RawData(spec, stores.pop("train"), test, validation=validation, further=stores)


def input_forms(batch: Collated) -> tuple[InputForm, ...]:
    """Nothing, unless every input is a tensor with a row for each sample."""
    inputs = batch.inputs
    several = inputs if type(inputs) is tuple else (inputs,)
    named = inputs.items() if isinstance(inputs, dict) else [(None, part) for part in several]
    if not all(isinstance(v, Tensor) and v.shape[:1] == batch.targets.shape[:1] for _, v in named):
        return ()
    return tuple(
        InputForm(name=name, dtype=str(v.dtype).removeprefix("torch."), shape=tuple(v.shape[1:]))
        for name, v in named
    )


def _input_spec(surveys: list[Survey]) -> DataSpec:
    train = surveys[0]
    inputs, (input_name, target_name) = train.first.inputs, train.names
    is_bytes = isinstance(inputs, Tensor) and inputs.dtype == torch.uint8
    spec = DataSpec(
        kind="structured",
        input_shape=(),
        input_name=input_name,
        target_name=target_name,
        input_scaling=Scaling(divisor=255 if is_bytes else 1),
    )
    if not all(survey.has_one_input for survey in surveys):
        return spec.model_copy(update={"inputs": input_forms(train.first)})
    kind, (low, high) = _kind(inputs), train.input_range
    pixels = (min(0.0, low), max(1.0, high)) if inputs.dim() == 4 else (0.0, 1.0)
    update = {"kind": kind, "input_shape": tuple(inputs.shape[1:]), "pixel_range": pixels}
    return spec.model_copy(update=update)


def _kind(inputs: Tensor) -> Kind:
    if not inputs.is_floating_point() and inputs.dtype != torch.uint8:
        return "tokens"
    return "image" if inputs.dim() == 4 and inputs.shape[1] in (1, 3) else "tensor"


def _with_targets(spec: DataSpec, surveys: list[Survey], has_classes: bool) -> DataSpec:
    shape = tuple(surveys[0].first.targets.shape[1:])
    positions = any("targets" in survey.ragged for survey in surveys)
    if has_classes:
        positions |= math.prod(shape) > 1 or any(s.has_ignored_targets for s in surveys)
        if not all(s.has_whole_targets and s.target_range[0] >= 0 for s in surveys):
            raise InputError(
                "data.name: a class label must be a whole number from 0 up. Renumber the classes, "
                'name the label to skip in data.ignore_index, or set data.task = "regression".'
            )
        if surveys[0].target_range[1] < 0:
            raise InputError("data.name: every training target is ignored. Check the labels.")
        count = int(max(1, *(survey.target_range[1] for survey in surveys))) + 1
        if count > MOST_CLASSES:
            raise InputError(
                f"data.name: the label {count - 1:,} would make {count:,} classes, and the most is "
                f'{MOST_CLASSES:,}. Number the classes from 0, or set data.task = "regression".'
            )
    else:
        count = 1 if positions else math.prod(shape)
    update = {
        "classes" if has_classes else "targets": tuple(map(str, range(count))),
        "positions": positions,
        "target_shape": shape if positions or (len(shape) > 1 and not has_classes) else (),
    }
    if positions:
        update["ignore_index"] = surveys[0].ignore_index
    return spec.model_copy(update=update)


def _with_tidy_targets(store: SampleStore, spec: DataSpec) -> SampleStore:
    """Classes as `[n]` integers and regression targets as `[n, k]` floats; positions stay."""

    def tidy(targets: Tensor) -> Tensor:
        if spec.classes:
            return targets.long() if spec.positions else targets.reshape(len(targets)).long()
        targets = targets if targets.is_floating_point() else targets.double()
        return targets if spec.positions else targets.reshape(len(targets), -1)

    if isinstance(store, Samples):
        return store.relabelled(tidy)
    assert isinstance(store, LazySamples)
    store = store.mapped(lambda batch: batch._replace(targets=tidy(batch.targets)))
    return replace(store, known_labels=store.labels.long() if spec.classes else store.labels)


def _require_alike(name: str, batch: Collated, train: Collated, spec: DataSpec) -> None:
    def forms(each: Collated) -> dict[str, object]:
        found: dict[str, object] = {}
        if spec.kind == "structured":
            found["inputs differ in their parts"] = sorted(f.name or "" for f in input_forms(each))
        else:
            found["inputs differ in shape"] = list(each.inputs.shape[1:])
        if not spec.positions:
            found["targets differ in shape"] = [math.prod(each.targets.shape[1:])]
        return found

    for (difference, own), wanted in zip(forms(batch).items(), forms(train).values(), strict=True):
        if own != wanted:
            raise InputError(
                f"data.name: {name} {difference} from training {difference.split()[0]}: {own} and "
                f"{wanted}. Match them."
            )
    if isinstance(train.inputs, Tensor) and (
        (batch.inputs.dtype == torch.uint8) != (train.inputs.dtype == torch.uint8)
    ):
        raise InputError(
            f"data.name: {name} inputs are {batch.inputs.dtype} and training inputs "
            f"{train.inputs.dtype}, and only uint8 is divided by 255. Give both one type."
        )


def with_class_names(raw: RawData, names: Sequence[str] | None) -> RawData:
    """A copy may lack the last classes, so the names also decide how many there are."""
    if not names or not 0 < len(raw.spec.classes) <= len(names) or len(set(names)) < len(names):
        return raw
    return replace(raw, spec=raw.spec.model_copy(update={"classes": tuple(map(str, names))}))
