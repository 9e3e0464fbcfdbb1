"""Explicit constructions, point selection and hardmax dynamics.

Experimental: these functions keep their arguments, but the weights and points that they return
may change from one release to the next.
"""

from fedsim.data.coresets.curvature import curvature_points
from fedsim.data.coresets.mesh import mesh_points
from fedsim.data.pairing import optimal_pairing
from fedsim.models.constructions.clusters import cluster_classifier
from fedsim.models.constructions.simultaneous import simultaneous_control
from fedsim.models.constructions.width_two import width_two_classifier
from fedsim.models.hardmax_dynamics import hardmax_dynamics, leaders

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
