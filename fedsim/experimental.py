"""Explicit constructions, point selection and hardmax dynamics.

Experimental: these functions keep their arguments, but the weights and points that they return
may change from one release to the next.
"""

from fedsim.controls.clusters import cluster_classifier
from fedsim.controls.simultaneous import simultaneous_control
from fedsim.controls.width_two import width_two_classifier
from fedsim.data.pairing import optimal_pairing
from fedsim.models.hardmax_dynamics import hardmax_dynamics, leaders
from fedsim.selection.curvature import curvature_points
from fedsim.selection.mesh import mesh_points

__all__ = [
    "cluster_classifier",
    "curvature_points",
    "hardmax_dynamics",
    "leaders",
    "mesh_points",
    "optimal_pairing",
    "simultaneous_control",
    "width_two_classifier",
]
