"""Integrated depth dose along a beam, sampled as the DoseRAD2026 challenge samples it."""

import math

import numpy as np
import SimpleITK as sitk

from beam3r.geometry.grid import Grid

ALIGNED = 1e-6  # image headers round their direction cosines


def depth_dose(dose_zyx: np.ndarray, grid: Grid, direction_xy: tuple[float, float]) -> np.ndarray:
    """The dose summed across the beam, at steps of the coarser in-plane spacing over the slice's diagonal.

    All NaN if the grid is tilted, so that its slices do not contain the beam.
    """
    slice_axis = int(np.abs(grid.axes[2]).argmax())
    if abs(grid.axes[:2, slice_axis] @ direction_xy) > ALIGNED:
        return np.full(1, np.nan)
    plane_yx = dose_zyx.sum(2 - slice_axis, dtype=np.float64)
    spacing_mm, axes = np.delete(grid.spacing_xyz_mm, slice_axis), np.delete(grid.axes[:2], slice_axis, 1)
    # A sample on the image's very edge counts on one side only, so the storage order is undone first.
    if abs(axes[0, 0]) < abs(axes[0, 1]):
        plane_yx, spacing_mm, axes = plane_yx.T, spacing_mm[::-1], axes[:, ::-1]
    sign_x, sign_y = np.where(axes.diagonal() < 0, -1, 1)
    return _sum_across(plane_yx[::sign_y, ::sign_x], spacing_mm, direction_xy @ (axes * (sign_x, sign_y)))


def idd_distance(reference: np.ndarray, predicted: np.ndarray) -> float:
    """RMS difference of two curves over the reference's peak. Empty samples count."""
    peak = reference.max()
    return float(np.sqrt(np.mean((predicted - reference) ** 2)) / peak) if peak > 0 else math.nan


def _sum_across(plane_yx: np.ndarray, spacing_xy_mm: np.ndarray, along_xy: np.ndarray) -> np.ndarray:
    """With the challenge's resampler, in which the outer pixels reach half a pixel beyond their centres."""
    plane = sitk.GetImageFromArray(plane_yx)
    plane.SetSpacing(spacing_xy_mm.tolist())
    size_xy, step_mm = np.array(plane.GetSize()), float(spacing_xy_mm.max())
    count = math.ceil(math.hypot(*size_xy * spacing_xy_mm) / step_mm) + 1
    x, y = along_xy
    axes = np.array([[x, -y], [y, x]])
    origin_mm = (size_xy - 1) * spacing_xy_mm / 2 - axes.sum(1) * step_mm * (count - 1) / 2
    place = origin_mm.tolist(), (step_mm, step_mm), axes.ravel().tolist()
    return sitk.GetArrayFromImage(sitk.Resample(plane, (count, count), sitk.Transform(), sitk.sitkLinear, *place)).sum(
        0
    )
