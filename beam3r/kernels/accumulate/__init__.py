"""Adding one map to a sum of maps."""

from beam3r.kernels.accumulate.definition import add_positive, example
from beam3r.kernels.dispatch import NUMBA, Operation

accumulate = Operation(add_positive, example, NUMBA)
