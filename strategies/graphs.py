"""Weighted graphs of clients, and their Laplacians."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

BYTES_PER_LINK = 160  # with the Laplacian and the work on its spectrum
_MAX_DENSE_SPECTRUM = 400
_DENSE_ABOVE = 0.1  # the share of all possible links past which a dense product is faster


@dataclass(frozen=True)
class Graph:
    size: int
    links: Tensor
    """`[links, 2]`, each once."""
    weights: Tensor

    @property
    def link_count(self) -> int:
        return len(self.links)

    def degrees(self) -> Tensor:
        """Each client's summed weights."""
        ends, weights = self.links.T.flatten(), self.weights.repeat(2)
        return self.weights.new_zeros(self.size).index_add_(0, ends, weights)

    def with_links(self, kept: Tensor) -> "Graph":
        return Graph(self.size, self.links[kept], self.weights[kept])

    def among(self, clients: Tensor) -> "Graph":
        """The links between `clients`, who are renumbered from 0."""
        numbers = torch.full((self.size,), -1).index_copy_(0, clients, torch.arange(len(clients)))
        present = (numbers >= 0).numpy()[self.links.numpy()]
        inner = self.with_links(torch.from_numpy(np.flatnonzero(present[:, 0] & present[:, 1])))
        return Graph(len(clients), numbers[inner.links], inner.weights)

    def laplacian(self, dtype: torch.dtype) -> Tensor:
        """L = diag(degrees) - A, sparse unless most clients are linked."""
        indices, values = self._entries()
        shape = (self.size, self.size)
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            matrix = torch.sparse_coo_tensor(
                indices, values.to(dtype), shape, check_invariants=False
            )
            dense = len(values) > _DENSE_ABOVE * self.size**2
            return matrix.to_dense() if dense else matrix.to_sparse_csr()

    def spectrum(self) -> tuple[int, float, float]:
        """The number of components, and the Laplacian's second-least and largest eigenvalues."""
        from scipy import sparse

        indices, values = self._entries()
        matrix = sparse.csc_array((values.numpy(), tuple(indices.numpy())), (self.size, self.size))
        matrix.eliminate_zeros()
        components = int(sparse.csgraph.connected_components(matrix, return_labels=False))
        if components == self.size:
            return components, 0.0, 0.0
        if self.size <= _MAX_DENSE_SPECTRUM or matrix.nnz > _DENSE_ABOVE * self.size**2:
            gap, largest = np.linalg.eigvalsh(matrix.toarray())[[1, -1]]
        else:
            bound = float(self.degrees()[self.links].sum(dim=1).max())
            gap, largest = _extremes(matrix, bound, connected=components == 1)
        return components, float(gap) if components == 1 else 0.0, float(largest)

    def _entries(self) -> tuple[Tensor, Tensor]:
        diagonal = torch.arange(self.size).expand(2, -1)
        indices = torch.cat([self.links.T, self.links.T.flip(0), diagonal], dim=1)
        return indices, torch.cat([-self.weights, -self.weights, self.degrees()])


@dataclass(frozen=True)
class CompleteGraph:
    """Everyone is linked to everyone, with one weight, so that no link needs to be stored."""

    size: int
    weight: float

    @property
    def link_count(self) -> int:
        return self.size * (self.size - 1) // 2

    def degrees(self) -> Tensor:
        return torch.full((self.size,), self.weight * (self.size - 1), dtype=torch.float64)

    def among(self, clients: Tensor) -> "CompleteGraph":
        return CompleteGraph(len(clients), self.weight)

    def spectrum(self) -> tuple[int, float, float]:
        value = self.weight * self.size if self.size > 1 else 0.0
        return 1, value, value

    def laplacian_times(self, rows: Tensor) -> Tensor:
        return (rows - rows.mean(dim=0)).mul_(self.weight * self.size)

    def link_by_link(self) -> Graph:
        links = torch.triu_indices(self.size, self.size, 1).T
        return Graph(self.size, links, torch.full((len(links),), self.weight, dtype=torch.float64))


def _extremes(laplacian: Any, bound: float, connected: bool) -> tuple[float, float]:
    """The second-least and largest eigenvalues of a sparse Laplacian that has none over `bound`.

    Lanczos is quick on a well-connected graph. On a thin one, such as a ring, the eigenvalues
    crowd together, but there the factorisation for shift-and-invert is cheap.
    """
    from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

    start = np.random.RandomState(0).standard_normal(laplacian.shape[0])
    solve = partial(eigsh, v0=start, return_eigenvectors=False)

    def extreme(operator: Any, end: str, beyond: float, rank: int) -> float:
        try:
            return float(solve(operator, 1, which=end, ncv=40, maxiter=30, tol=1e-9)[0])
        except ArpackNoConvergence:
            return float(solve(laplacian, rank, sigma=beyond).max())

    # This moves the constant vector's eigenvalue from 0 to the top, leaving the gap as the least.
    lifted = LinearOperator(
        laplacian.shape, lambda x: laplacian @ x + bound * x.mean(), dtype=float
    )
    gap = extreme(lifted, "SA", -1e-9 * bound, 2) if connected else 0.0
    return gap, extreme(laplacian, "LA", bound * (1 + 1e-9), 1)
