"""Folding 2 x 2 nodes of depth and height into the channels of a network, and back."""

from beam3r.kernels.dispatch import NUMBA, Operation
from beam3r.kernels.packing.definition import (
    PHASES,
    add_corrections,
    example_channels,
    example_corrections,
    mirror,
    pack_channels,
    unpack,
)

__all__ = ["PHASES", "corrected", "mirror", "pack", "unpack"]

pack = Operation(pack_channels, example_channels, NUMBA, forward_only=True)
corrected = Operation(add_corrections, example_corrections, NUMBA, forward_only=True)
