"""The constructions as `[model]` sections. They read all clients' samples, and need no round."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.data.points import Matrix
from fedsim.data.samples import SampleStore
from fedsim.data.spec import DataSpec
from fedsim.models.constructions import clusters, simultaneous, width_two
from fedsim.models.controlled_flow import Activation, ControlledFlow, OdeNetwork, Solver, affine
from fedsim.models.pictures.trajectories import draw_controls, draw_regions
from fedsim.models.source import ModelSource, Trained


class Construction(ModelSource):
    def build(self, spec: DataSpec) -> nn.Module:
        raise InputError("model.name: a construction is computed from samples. Give it data.")

    def build_for(self, spec: DataSpec, train: SampleStore) -> nn.Module:
        inputs, targets = spec.prepare(train.in_memory(), torch.float64).tensors
        seed = int(torch.randint(2**31, ()))
        return self._construct(spec, inputs.flatten(1).numpy(), targets.numpy(), seed)

    @abstractmethod
    def _construct(self, spec: DataSpec, points: Matrix, targets: Any, seed: int) -> nn.Module: ...


class SimultaneousControl(Construction):
    """Experimental: a ReLU flow that takes each input exactly to its target."""

    width: PositiveInt = 1
    """Neurons on each piece: N points take at most 2 ceil(N / width) pieces."""
    lift: bool = False
    """Take (x, 0) to (x, y) and read out y, which serves for any dimensions."""

    def _construct(self, spec: DataSpec, points: Matrix, targets: Any, seed: int) -> nn.Module:
        if spec.classes:
            raise InputError(
                "model.name: this construction takes numbers as targets. Set data.task = "
                '"regression", or use "width-2-classifier".'
            )
        if self.lift:
            points, targets = np.hstack([points, 0 * targets]), np.hstack([points, targets])
        elif points.shape != targets.shape:
            raise InputError(
                f"model.name: a flow keeps the dimension, and here inputs have {points.shape[1]} "
                f"and targets {targets.shape[1]}. Set model.lift = true."
            )
        flow = simultaneous.simultaneous_control(points, targets, self.width, seed)
        return self._around(flow, spec)

    def restore(self, spec: DataSpec, state: dict[str, Tensor]) -> nn.Module:
        return self._around(_stored_flow(state, "relu"), spec)

    def _around(self, flow: ControlledFlow, spec: DataSpec) -> OdeNetwork:
        if not self.lift:
            return OdeNetwork(nn.Identity(), flow, nn.Identity())
        features, axes = math.prod(spec.input_shape), np.eye(flow.w.shape[-1])
        return OdeNetwork(affine(axes[:, :features], 0), flow, affine(axes[features:], 0))

    def inspect(self, trained: Trained, folder: Path) -> dict[str, Any]:
        network, (inputs, targets) = trained.module, trained.train.tensors
        assert isinstance(network, OdeNetwork)
        undo = trained.spec.target_scaling.undo
        draw_controls(network.trajectory(inputs), None, (), trained.title, folder / "control.png")
        return {
            "points": len(inputs),
            "pieces": network.flow.pieces,
            "bound": simultaneous.bound_on_pieces(len(inputs), self.width),
            "largest_error": float((undo(network(inputs)) - undo(targets)).abs().max()),
        }


class ClusterClassifier(Construction):
    """Experimental: a flow that lifts the smaller of two classes, d points at a time."""

    activation: clusters.Slab = "clipped"
    """A group takes two pieces with clip(s, 0, 1), and three with "relu"."""

    def _construct(self, spec: DataSpec, points: Matrix, targets: Any, seed: int) -> nn.Module:
        _require_classes(spec)
        return clusters.cluster_classifier(points, targets, self.activation, seed)

    def restore(self, spec: DataSpec, state: dict[str, Tensor]) -> nn.Module:
        flow = _stored_flow(state, self.activation)
        return OdeNetwork(_stored_layer(state, "lift"), flow, _stored_layer(state, "readout"))

    def inspect(self, trained: Trained, folder: Path) -> dict[str, Any]:
        network, (inputs, labels) = trained.module, trained.train.tensors
        assert isinstance(network, OdeNetwork)
        states, lifted = network.trajectory(inputs), int(labels.bincount().min())
        # Between a group's pieces the other points are far out, on their way back.
        states = states[:: clusters.bound_on_pieces(1, 1, self.activation)]
        draw_controls(states, labels, trained.spec.classes, trained.title, folder / "control.png")
        return {
            "points": len(inputs),
            "pieces": network.flow.pieces,
            "bound": clusters.bound_on_pieces(lifted, states.shape[-1], self.activation),
        }


class WidthTwoClassifier(Construction):
    """Experimental: a ReLU network of width 2 that memorises any distinct points."""

    def _construct(self, spec: DataSpec, points: Matrix, targets: Any, seed: int) -> nn.Module:
        _require_classes(spec)
        return width_two.width_two_classifier(points, targets, spec.outputs, seed)

    def restore(self, spec: DataSpec, state: dict[str, Tensor]) -> nn.Module:
        first, readout = _stored_layer(state, "first"), _stored_layer(state, "readout")
        return width_two.NarrowNetwork(first, state["weights"], state["biases"], readout)

    def inspect(self, trained: Trained, folder: Path) -> dict[str, Any]:
        network, points = trained.module, len(trained.train)
        assert isinstance(network, width_two.NarrowNetwork)
        draw_regions(network, trained.train, trained.spec, trained.title, folder / "regions.png")
        bound = width_two.bound_on_layers(points, trained.spec.outputs)
        return {"points": points, "layers": network.layers, "bound": bound}


def _require_classes(spec: DataSpec) -> None:
    if not spec.classes:
        raise InputError(
            'model.name: this construction takes classes. Set data.task = "classification", or '
            'use "simultaneous-control".'
        )


def _stored_flow(state: dict[str, Tensor], activation: Activation) -> ControlledFlow:
    w, a, b = (state[f"flow.{name}"] for name in "wab")
    return ControlledFlow(w, a, b, 1.0, activation, Solver())


def _stored_layer(state: dict[str, Tensor], name: str) -> nn.Linear:
    return affine(state[f"{name}.weight"], state[f"{name}.bias"])
