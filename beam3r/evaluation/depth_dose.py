"""Integrated depth dose along a beam, sampled as the DoseRAD2026 challenge samples it."""

import math

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike
from scipy import ndimage

from beam3r.geometry.frames import PARALLEL_RAD
from beam3r.geometry.grid import Grid

FINE_STEPS = 16  # to a sample, along a beam that crosses the slices


def sampling(grid: Grid) -> tuple[int, float]:
    """The index axis across the slices, and the step of a depth dose: the coarser spacing within them."""
    slice_axis = int(np.abs(grid.axes[2]).argmax())
    return slice_axis, float(np.delete(grid.spacing_xyz_mm, slice_axis).max())


def depth_dose(dose_zyx: np.ndarray, grid: Grid, direction: ArrayLike) -> np.ndarray:
    """The dose summed across a beam of this LPS direction. The middle of the curve is the middle of the grid.

    A sample counts the dose once for each area of one step by one slice thickness.
    """
    slice_axis, _ = sampling(grid)
    if abs((along := direction @ grid.axes)[slice_axis]) > PARALLEL_RAD:
        return _sum_across_slices(dose_zyx, grid, along)
    plane_yx = dose_zyx.sum(2 - slice_axis, dtype=np.float64)
    spacing_mm, axes = np.delete(grid.spacing_xyz_mm, slice_axis), np.delete(grid.axes, slice_axis, 1)
    # A sample on the image's very edge counts on one side only, so the storage order is undone first.
    if abs(axes[0, 0]) < abs(axes[0, 1]):
        plane_yx, spacing_mm, axes = plane_yx.T, spacing_mm[::-1], axes[:, ::-1]
    sign_x, sign_y = np.where(axes.diagonal() < 0, -1, 1)
    return _sum_across(plane_yx[::sign_y, ::sign_x], spacing_mm, direction @ (axes * (sign_x, sign_y)))


def idd_distance(reference: np.ndarray, predicted: np.ndarray) -> float:
    """RMS difference of two curves over the reference's peak. Empty samples count."""
    peak = reference.max()
    return float(np.sqrt(np.mean((predicted - reference) ** 2)) / peak) if peak > 0 else math.nan


def _sum_across_slices(dose_zyx: np.ndarray, grid: Grid, along_xyz: np.ndarray) -> np.ndarray:
    """Each voxel is shared among the steps by its volume in them. In the slices' plane the length tends to theirs."""
    slice_axis, step_mm = sampling(grid)
    size_mm, rise = np.multiply(grid.shape_zyx[::-1], grid.spacing_xyz_mm), abs(along_xyz[slice_axis])
    diagonal_mm = math.hypot(*np.delete(size_mm, slice_axis)) * math.hypot(*np.delete(along_xyz, slice_axis))
    count = math.ceil((diagonal_mm + rise * size_mm[slice_axis]) / step_mm) + 1
    strides_zyx = (along_xyz * grid.spacing_xyz_mm)[::-1] * FINE_STEPS / step_mm
    z, y, x = ((np.arange(n) - (n - 1) / 2) * stride for n, stride in zip(grid.shape_zyx, strides_zyx, strict=True))
    fine = np.zeros(count * FINE_STEPS)
    in_slice = (y[:, None] + x).ravel() + (len(fine) - 1) / 2
    for offset, plane in zip(z, dose_zyx, strict=True):
        dosed = np.flatnonzero(plane)
        (part, first), values = np.modf(in_slice[dosed] + offset), plane.ravel()[dosed]
        for cells, shares in (first, 1 - part), (first + 1, part):
            fine += np.bincount(cells.astype(int), values * shares, len(fine))
    for width in abs(strides_zyx[strides_zyx != 0]):  # a voxel's shadow is that of its three edges, convolved
        reach = math.ceil(width / 2)
        edge = np.diff(np.arange(-reach - 0.5, reach + 1).clip(-width / 2, width / 2)) / width
        fine = ndimage.convolve1d(fine, edge, mode="constant")
    return fine.reshape(count, FINE_STEPS).sum(1) * np.delete(grid.spacing_xyz_mm, slice_axis).prod() / step_mm**2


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
