"""The energy that attenuated photons release."""

from beam3r.kernels.dispatch import NUMBA, TRITON, Operation
from beam3r.kernels.release.definition import example, release_energy

release = Operation(release_energy, example, NUMBA | TRITON, forward_only=True)
