"""Matrices that are given as options."""

import torch
from torch import Tensor

from fedsim import InputError

Matrix = float | list[float] | list[list[float]]
"""A multiple of the identity, a diagonal, or a list of rows."""


def as_tensor(matrix: Matrix, size: int, key: str) -> Tensor:
    """A diagonal, `[size]`, or a whole matrix, `[size, size]`, in float64."""
    rows = matrix if isinstance(matrix, list) else [matrix] * size
    if len(rows) != size or any(isinstance(row, list) and len(row) != size for row in rows):
        raise InputError(
            f"{key}: the model has {size:,} parameters. Give one number, a diagonal of that "
            "length, or a square matrix of that size."
        )
    return torch.tensor(rows, dtype=torch.float64)


def positive_definite(matrix: Matrix, size: int, key: str) -> Tensor:
    tensor = as_tensor(matrix, size, key)
    symmetric = tensor.dim() == 1 or torch.allclose(tensor, tensor.T)
    eigenvalues = tensor if tensor.dim() == 1 else torch.linalg.eigvalsh(tensor)
    if not symmetric or eigenvalues.min() <= 0:
        raise InputError(f"{key}: it must be symmetric and positive definite. Correct it.")
    return tensor


def power(matrix: Tensor, exponent: float) -> Tensor:
    """A power of a positive definite diagonal or matrix."""
    if matrix.dim() == 1:
        return matrix**exponent
    values, vectors = torch.linalg.eigh(matrix)
    result: Tensor = vectors * values[..., None, :] ** exponent @ vectors.mT
    return result


def times(matrix: Tensor, rows: Tensor) -> Tensor:
    """`matrix` applied to each row. It is a diagonal, a matrix, or a matrix for each row."""
    matrix = matrix.to(rows.dtype)
    return rows * matrix if matrix.dim() == 1 else (rows[:, None] @ matrix.mT)[:, 0]
