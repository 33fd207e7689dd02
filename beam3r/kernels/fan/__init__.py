"""Path integrals along the rays of a point source."""

from beam3r.kernels.dispatch import NUMBA, TRITON, Operation
from beam3r.kernels.fan.definition import example, integrate_fan

fan_depth = Operation(integrate_fan, example, NUMBA | TRITON)
