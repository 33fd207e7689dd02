"""Turning columns of dose, whose slices are fastest in memory, into the slices that images store."""

from beam3r.kernels.dispatch import NUMBA, TRITON, Operation
from beam3r.kernels.slices.definition import columns_to_slices, example

to_slices = Operation(columns_to_slices, example, NUMBA | TRITON)
