"""A thorax of elliptical cylinders, with a spherical target between the lungs."""

import numpy as np

from beam3r.geometry.grid import Grid, Image
from beam3r.physics.tissue import AIR_HU

GRID = Grid((51, 105, 145), (2.0, 2.0, 2.0), (-144.0, -104.0, -50.0))
BODY_HALF_XY_MM = 135.0, 95.0
TARGET_MM, TARGET_RADIUS_MM = (0.0, -10.0, 0.0), 15.0
TARGET, LUNGS, CORD = 1, 2, 3
NAMES = {TARGET: "Target", LUNGS: "Lungs", CORD: "Spinal cord"}


def draw_phantom() -> tuple[Image, Image]:
    """The CT in HU, and its label map."""
    points_mm = GRID.to_mm(np.moveaxis(np.indices(GRID.shape_zyx)[::-1], 0, -1))

    def cylinder(centre_xy_mm: tuple[float, float], half_xy_mm: tuple[float, float]) -> np.ndarray:
        return np.linalg.norm((points_mm[..., :2] - centre_xy_mm) / half_xy_mm, axis=-1) <= 1

    hu, labels = np.full(GRID.shape_zyx, AIR_HU, np.int16), np.zeros(GRID.shape_zyx, np.uint8)
    for inside, value_hu, label in [
        (cylinder((0, 0), BODY_HALF_XY_MM), 0, 0),
        (cylinder((-72, 5), (40, 60)) | cylinder((72, 5), (40, 60)), -750, LUNGS),
        (cylinder((0, 55), (20, 22)), 600, 0),
        (cylinder((0, 60), (7, 7)), 30, CORD),
        (np.linalg.norm(points_mm - TARGET_MM, axis=-1) <= TARGET_RADIUS_MM, 60, TARGET),
    ]:
        hu[inside], labels[inside] = value_hu, label
    return Image(GRID, hu), Image(GRID, labels)
