"""The task for a module and its data: how it is called, its loss, and the metrics that apply."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fedsim.core.errors import InputError
from fedsim.data.dataset import Dataset
from fedsim.data.samples import Collated
from fedsim.data.spec import DataSpec, Scaling
from fedsim.models import compatibility, positions, predictions
from fedsim.models.token_inputs import forward_parameters
from fedsim.training.calling import Call, loss_in
from fedsim.training.module_with_loss import ModuleWithLoss
from fedsim.training.position_tasks import PositionClassification, PositionRegression
from fedsim.training.tasks import (
    Classification,
    Loss,
    Objective,
    Regression,
    Task,
    binary_cross_entropy,
)


def usual_task(name: str | None, user_loss: Loss | None, data: Dataset) -> Task | None:
    """As far as the data decides it. Data without targets has none."""
    spec = data.spec
    if data.objective is not None:
        if name is not None:
            raise InputError("model.loss: this data brings its own loss. Leave model.loss out.")
        return Objective(function=data.objective.function, minimum=data.objective.minimum)
    has_classes = bool(spec.classes) or spec.next_token
    if not (has_classes or spec.targets):
        return None
    if user_loss is None and name is not None and (name == "cross-entropy") != has_classes:
        job = "classification" if has_classes else "regression"
        raise InputError(f"model.loss: '{name}' is no loss for {job}. Leave model.loss out.")
    if has_classes and spec.positions:
        return PositionClassification(user_loss, ignore_index=spec.ignore_index)
    if has_classes:
        return Classification(user_loss)
    if spec.multi_label and name is None:
        return Regression(user_loss or binary_cross_entropy)
    factor = 0.5 if name == "half-mse" else 1.0
    if spec.positions:
        return PositionRegression(user_loss, factor=factor, ignore_index=spec.ignore_index)
    return Regression(user_loss, factor=factor, target_scale=spec.target_scaling.std)


@torch.no_grad()
def find_call(with_loss: ModuleWithLoss, batch: Collated, spec: DataSpec) -> Call:
    """A module that names a dict's target gets it if it must, or if it then returns its loss."""
    task, parameters = with_loss.task, forward_parameters(with_loss.module)
    call = replace(task.call, input_name=spec.input_name if spec.input_name in parameters else None)
    name = spec.target_name if spec.target_name in parameters else None
    if name is None and "labels" in parameters and (spec.target_name or positions.copies(batch)):
        name = "labels"
    if name is None:
        return call
    trial, passing = with_loss.copy().module.eval(), replace(call, target_name=name)
    own = without = None
    with suppress(Exception):
        own = loss_in(passing(trial, *batch.clone()))
    with suppress(Exception):
        without = call(trial, *batch.clone())
    if own is None or task.user_loss is not None:
        return passing if without is None else call
    return replace(passing, returns_loss=True)


def task_for_outputs(
    task: Task, trial: ModuleWithLoss, batch: Collated, spec: DataSpec
) -> tuple[Task, DataSpec]:
    """The task with the metrics that the outputs support, and its specification."""
    task = replace(task, user_loss=trial.eval().task.user_loss, call=trial.task.call)
    outputs = compatibility.outputs_on(trial, batch, spec)
    task, spec = _fitted(task, trial.module, outputs, batch, spec)
    loss = task.given_loss
    sums_loss = loss is not None and compatibility.returns_sum(loss, outputs, batch.targets)
    return replace(task, sums_loss=sums_loss), spec


def _fitted(
    task: Task, module: nn.Module, outputs: Any, batch: Collated, spec: DataSpec
) -> tuple[Task, DataSpec]:
    targets = batch.targets
    may_be_labels = spec.binary_targets
    spec = spec.model_copy(update={"binary_targets": False})
    if isinstance(task, PositionClassification):
        return positions.fitted(task, module, outputs, batch, spec), spec
    if task.call.returns_loss:
        return predictions.under_its_own_loss(task, outputs, targets, spec), spec
    if task.user_loss is None:
        compatibility.require_fitting_outputs(outputs, targets, spec)
        return task, spec
    if spec.target_shape and not spec.positions and _fails(task.user_loss, outputs, targets):
        task = replace(task, target_shape=spec.target_shape)
    loss = task.given_loss
    assert loss is not None
    if isinstance(task, Regression) and may_be_labels:
        labels = (spec.target_scaling.undo(targets) > 0.5).to(targets)
        if (on_labels := predictions.as_labels(task, outputs, labels)) is not None:
            compatibility.require_fitting_loss(loss, outputs, labels, spec)
            unscaled = {"target_scaling": Scaling(), "binary_targets": True}
            return on_labels, spec.model_copy(update=unscaled)
    compatibility.require_fitting_loss(loss, outputs, targets, spec)
    if isinstance(task, PositionRegression):
        positions.require_padding_ignored(task, outputs, targets)
    if isinstance(task, Regression):
        return predictions.with_rmse(task, outputs, targets, spec), spec
    assert isinstance(task, Classification)
    return predictions.with_accuracy(task, outputs, targets, len(spec.classes)), spec


def _fails(loss: Loss, outputs: Any, targets: torch.Tensor) -> bool:
    with suppress(Exception), torch.no_grad():
        loss(outputs, targets.clone())
        return False
    return True
