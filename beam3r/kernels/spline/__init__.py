"""Cubic B-splines in the axial plane. One operation samples a CT on a lattice, and a lattice on a CT."""

from beam3r.kernels.dispatch import NUMBA, TRITON, Operation
from beam3r.kernels.spline.definition import basis, example, prefilter_, sample_spline

__all__ = ["basis", "prefilter_", "sample"]

sample = Operation(sample_spline, example, NUMBA | TRITON)
