"""Points in the plane, left over from simplifying a surface (Garland and Heckbert 1997)."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers


def mesh_points(points: ArrayLike, values: ArrayLike, count: int) -> Integers:
    """The `count` of the distinct `points`, `[n, 2]`, that keep the surface's shape best.

    Each vertex v = (x, y, f, 1) has Q, the sum of p p' over the planes p of its triangles. Again
    and again the vertex j is contracted into the neighbour i with the least v_i' (Q_i + Q_j) v_i.
    A vertex on the boundary moves only along it, so corners stay, whatever the `count`.
    """
    points, values = np.asarray(points, np.float64), np.asarray(values, np.float64)
    if values.ndim != 1 or points.shape != (len(values), 2):
        raise InputError("Give points of shape [n, 2], and a value at each.")
    triangulation = _triangulate(points)
    lifted = np.column_stack([points, values])
    vertices = np.column_stack([lifted - lifted.mean(axis=0), np.ones(len(points))])
    quadrics, sides = _quadrics(vertices, triangulation.simplices), _sides(points)
    starts, adjacent = triangulation.vertex_neighbor_vertices
    neighbours = {j: set(own.tolist()) for j, own in enumerate(np.split(adjacent, starts[1:-1]))}

    def cost(j: int, i: int) -> float:
        return float(vertices[i] @ (quadrics[i] + quadrics[j]) @ vertices[i])

    queue = [(cost(j, i), j, i) for j in neighbours for i in neighbours[j] if sides[j] <= sides[i]]
    heapq.heapify(queue)
    while len(neighbours) > count and queue:
        queued, j, i = heapq.heappop(queue)
        if i not in neighbours.get(j, ()) or queued != cost(j, i):
            continue  # out of date
        quadrics[i] += quadrics[j]
        for other in neighbours.pop(j):
            neighbours[other].remove(j)
            if other != i:
                neighbours[other].add(i)
                neighbours[i].add(other)
        for other in neighbours[i]:
            for source, target in ((i, other), (other, i)):
                if sides[source] <= sides[target]:
                    heapq.heappush(queue, (cost(source, target), source, target))
    return np.array(sorted(neighbours), np.int64)


def _triangulate(points: NDArray[np.float64]) -> Any:
    from scipy.spatial import Delaunay, QhullError

    try:
        return Delaunay(points)
    except QhullError as error:
        raise InputError("The points lie on one line, which has no mesh. Use curvature.") from error


def _quadrics(vertices: NDArray[np.float64], triangles: Integers) -> NDArray[np.float64]:
    first, second, third = vertices[triangles.T, :3]
    normals = np.cross(second - first, third - first)
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), np.finfo(float).tiny)
    planes = np.column_stack([normals, -(normals * first).sum(axis=1)])
    quadrics = np.zeros((len(vertices), 4, 4))
    np.add.at(quadrics, triangles, np.einsum("ti,tj->tij", planes, planes)[:, None])
    return quadrics


def _sides(points: NDArray[np.float64]) -> list[frozenset[int]]:
    """For each point, the sides of the convex hull that it lies on."""
    from scipy.spatial import ConvexHull

    lines = ConvexHull(points).equations
    distances = np.abs(points @ lines[:, :2].T + lines[:, 2])
    on_side = distances <= 1e-9 * np.ptp(points, axis=0).max()
    return [frozenset(np.flatnonzero(row).tolist()) for row in on_side]
