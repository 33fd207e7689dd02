"""The limits on the space that an image covers."""

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid

LARGEST_IN_PLANE_MM, LARGEST_LENGTH_MM = 1000.0, 2200.0
SMALLEST_IN_PLANE_MM = 8.0


def check_extent(upright: Grid) -> None:
    size_xyz_mm = np.multiply(upright.shape_zyx[::-1], upright.spacing_xyz_mm)
    size = " x ".join(f"{length:.4g}" for length in size_xyz_mm)
    if (size_xyz_mm > [LARGEST_IN_PLANE_MM, LARGEST_IN_PLANE_MM, LARGEST_LENGTH_MM]).any():
        limit = f"{LARGEST_IN_PLANE_MM:g} x {LARGEST_IN_PLANE_MM:g} x {LARGEST_LENGTH_MM:g}"
        raise InputError(f"spacing: the image covers {size} mm; the limit is {limit} mm")
    if size_xyz_mm[:2].min() < SMALLEST_IN_PLANE_MM:
        raise InputError(f"spacing: the image covers only {size} mm; is its spacing in millimetres?")
