"""The state of a proton beam along straight rays."""

from beam3r.kernels.dispatch import NUMBA, TRITON, Operation
from beam3r.kernels.rays.definition import RESIDUAL, SCATTERING, STOPPING, WEIGHT, WET, example, nearest, trace_rays

__all__ = ["RESIDUAL", "SCATTERING", "STOPPING", "WEIGHT", "WET", "nearest", "trace"]

trace = Operation(trace_rays, example, NUMBA | TRITON)
