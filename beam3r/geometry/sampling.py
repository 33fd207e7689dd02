"""An image's values at the voxel centres of another grid."""

import math

import numpy as np
from scipy import ndimage

from beam3r.geometry.grid import Grid, Image

SAME_POINT_MM = 0.01  # image headers round their geometry
CHUNK_VOXELS = 2**18


def same_grid(first: Grid, second: Grid) -> bool:
    return first.shape_zyx == second.shape_zyx and abs(first.corners_mm - second.corners_mm).max() <= SAME_POINT_MM


def index_map(source: Grid, target: Grid) -> tuple[np.ndarray, np.ndarray]:
    """`step` and `start`, such that `step @ index + start` takes columns of z, y, x indices from source to target."""
    probes = target.to_index(source.to_mm(np.r_[np.zeros((1, 3)), np.eye(3)[::-1]]))[:, ::-1].T
    return probes[:, 1:] - probes[:, :1], probes[:, :1]


def sample(
    image: Image, grid: Grid, voxels: np.ndarray | None = None, *, reach_voxels: float = 0.5, nearest: bool = False
) -> np.ndarray:
    """Trilinear values on all of `grid`, or at its `voxels`, given as flat indices. Where there is no image, NaN.

    The outermost voxels keep their value for `reach_voxels` beyond their centres. A lone slice fills its thickness.
    """
    values_zyx = image.values_zyx.astype(np.result_type(image.values_zyx, np.float32), copy=False)
    if same_grid(image.grid, grid):
        return values_zyx if voxels is None else values_zyx.ravel()[voxels]

    step, start = index_map(grid, image.grid)
    last = np.reshape(image.grid.shape_zyx, (3, 1)) - 1
    reach = np.where(last > 0, reach_voxels, max(reach_voxels, 0.5))
    rounding = SAME_POINT_MM / np.reshape(image.grid.spacing_xyz_mm[::-1], (3, 1))
    found = np.full(math.prod(grid.shape_zyx) if voxels is None else len(voxels), np.nan, values_zyx.dtype)
    for first in range(0, len(found), CHUNK_VOXELS):
        chunk = slice(first, min(first + CHUNK_VOXELS, len(found)))
        flat = np.r_[chunk] if voxels is None else voxels[chunk]
        index = step @ np.unravel_index(flat, grid.shape_zyx) + start
        halves = np.rint(2 * index) / 2  # a point on a voxel's centre or face stays there, however it was rounded
        np.copyto(index, halves, where=abs(index - halves) <= rounding)
        inside = ((index >= -reach) & ((index < last + reach) | (index == last))).all(0)
        found[chunk][inside] = ndimage.map_coordinates(values_zyx, index[:, inside], order=1 - nearest, mode="nearest")
    return found.reshape(grid.shape_zyx) if voxels is None else found
