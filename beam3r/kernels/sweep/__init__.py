"""Streams of electrons along one lattice axis: a linear recurrence that the density gates."""

from beam3r.kernels.dispatch import NUMBA, TRITON, Operation
from beam3r.kernels.sweep.definition import GROUPS, example, sweep_streams

__all__ = ["GROUPS", "sweep"]

sweep = Operation(sweep_streams, example, NUMBA | TRITON)
