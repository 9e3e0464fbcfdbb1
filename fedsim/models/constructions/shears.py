"""Flows made of shears: neurons that move points along their own hyperplane."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fedsim.data.points import Matrix
from fedsim.models.controlled_flow import Activation, ControlledFlow, Solver


class Shears(NamedTuple):
    """Neurons w_k sigma(a_k.x + b_k) with a_k.w_k = 0, for which one Euler step is exact."""

    w: Matrix
    a: Matrix
    b: Matrix


def flow_of(groups: list[Shears], width: int, activation: Activation) -> ControlledFlow:
    """Each group in turn, `width` neurons to a piece that lasts time 1."""
    controls = []
    for parts in zip(*groups, strict=True):
        pieces = [_in_pieces(part, width) for part in parts]
        controls.append(torch.from_numpy(np.concatenate(pieces)))
    w, a, b = controls
    return ControlledFlow(w, a, b, 1.0, activation, Solver())


@torch.no_grad()
def apply_to(module: nn.Module, points: Matrix) -> Matrix:
    return np.asarray(module(torch.from_numpy(points)))


def _in_pieces(rows: Matrix, width: int) -> Matrix:
    pieces = math.ceil(len(rows) / width)
    padded = np.zeros((pieces * width, *rows.shape[1:]))
    padded[: len(rows)] = rows
    return padded.reshape(pieces, width, *rows.shape[1:])
