"""Integrated depth dose along a beam, sampled as the DoseRAD2026 challenge samples it."""

import math

import numpy as np
from scipy import ndimage

from beam3r.geometry.boxes import bounding_box
from beam3r.geometry.grid import Grid

ALIGNED = 1e-6  # image headers round their direction cosines


def depth_dose(dose_zyx: np.ndarray, grid: Grid, direction_xy: tuple[float, float]) -> np.ndarray:
    """The dose summed across the beam, at steps of the coarser in-plane spacing over the slice's diagonal.

    All NaN if the grid is tilted, so that its slices do not contain the beam.
    """
    direction_zyx = (grid.axes.T @ (*direction_xy, 0.0))[::-1]
    slice_axis = int(np.abs(grid.axes[2, ::-1]).argmax())
    if abs(direction_zyx[slice_axis]) > ALIGNED:
        return np.full(1, np.nan)
    spacing = np.delete(grid.spacing_xyz_mm[::-1], slice_axis)
    plane = dose_zyx.sum(slice_axis, dtype=np.float64)
    return _sum_across(plane, spacing / spacing.max(), np.delete(direction_zyx, slice_axis))


def idd_distance(reference: np.ndarray, predicted: np.ndarray) -> float:
    """RMS difference of two curves over the reference's peak. Empty samples count."""
    peak = reference.max()
    return float(np.sqrt(np.mean((predicted - reference) ** 2)) / peak) if peak > 0 else math.nan


def _sum_across(plane: np.ndarray, pixel: np.ndarray, along: np.ndarray) -> np.ndarray:
    """`pixel` is the plane's spacing in steps of the curve. Only the samples that can meet dose are taken."""
    curve = np.zeros(math.ceil(np.hypot(*(plane.shape * pixel))) + 1)
    rows, columns = bounding_box(plane != 0)
    if rows.start == rows.stop:
        return curve
    across = np.array([along[1], -along[0]])
    centre = (np.array(plane.shape) - 1) / 2
    corners = [(row, column) for row in (rows.start - 1, rows.stop) for column in (columns.start - 1, columns.stop)]
    reach = (corners - centre) * pixel @ np.array([along, across]).T
    offsets = np.arange(len(curve)) - (len(curve) - 1) / 2
    near_along, near_across = (offsets >= reach.min(0)[:, None]) & (offsets <= reach.max(0)[:, None])
    points = [
        centre[axis] + offsets[near_along, None] * (along / pixel)[axis] + offsets[near_across] * (across / pixel)[axis]
        for axis in range(2)
    ]
    curve[near_along] = ndimage.map_coordinates(plane, points, order=1).sum(1)
    return curve
