"""Halving the height step of a spline, to add detail that its lattice cannot hold."""

from beam3r.kernels.dispatch import NUMBA, Operation
from beam3r.kernels.refine.definition import example, refine_heights

refined = Operation(refine_heights, example, NUMBA, forward_only=True)
