"""Proton dose summed over a bundle of scattered paths."""

from beam3r.kernels.dispatch import NUMBA, TRITON, Operation
from beam3r.kernels.paths.definition import example, follow_paths, interpolate

__all__ = ["interpolate", "path_dose"]

path_dose = Operation(follow_paths, example, NUMBA | TRITON)
