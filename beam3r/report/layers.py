"""Volumes as the page holds them: cropped, thinned to a budget, rounded to 16-bit codes and compressed.

A layer keeps its image's orientation and carries its own affine, so the page samples it in LPS millimetres.
"""

import base64
import math
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from beam3r.geometry.boxes import bounding_box
from beam3r.geometry.grid import Grid, Image, as_index, as_vector

MAX_SMOOTH_VOXELS = 6_000_000
MAX_CATEGORY_VOXELS = 32_000_000  # they compress a hundredfold, so only the browser's memory limits them
LAST_CODE = 2**16 - 1
DOSE_STEPS = 2000

Json = dict[str, Any]


def cropped(image: Image, wanted_zyx: np.ndarray, margin_mm: float = 0.0) -> Image:
    """The box around the wanted voxels and at least one more. With none wanted, the whole image."""
    box = bounding_box(wanted_zyx, (margin_mm // np.array(image.grid.spacing_xyz_mm[::-1])).astype(int) + 1)
    if not (values := image.values_zyx[box]).size:
        return image
    return Image(image.grid.crop(as_index([axis.start for axis in box]), as_index(values.shape)), values)


def smooth_layer(image: Image, offset: float, step: float) -> Json:
    """Values are `offset + step * code`. An image beyond the budget is averaged over blocks."""
    factors, grid = _coarsened(image.grid, MAX_SMOOTH_VOXELS)
    missing = np.multiply(grid.shape_zyx, factors) - image.grid.shape_zyx
    padded = np.pad(image.values_zyx, [(0, count) for count in missing], mode="edge")
    total = np.zeros(grid.shape_zyx, np.float32)
    for z, y, x in np.ndindex(*factors):
        total += np.maximum(padded[z :: factors[0], y :: factors[1], x :: factors[2]].astype(np.float32), offset)
    codes = np.rint((total / factors.prod() - offset) / step).clip(0, LAST_CODE)
    return _encoded(grid, codes) | {"offset": offset, "step": step, "averaged": bool(factors.prod() > 1)}


def dose_layer(dose: Image, full_scale_gy: float) -> Json:
    """Dose, or a difference of doses. It reads as 0 where it is cropped, and is known on the grid `whole`."""
    size_gy = np.abs(dose.values_zyx)
    peak_gy = float(size_gy.max()) or full_scale_gy
    lowest_gy = min(float(dose.values_zyx.min()), 0)
    step_gy = max(min(peak_gy, full_scale_gy) / DOSE_STEPS, (peak_gy - lowest_gy) / (LAST_CODE - 1))
    if lowest_gy:  # finer steps would only record noise
        step_gy = max(step_gy, full_scale_gy / DOSE_STEPS)
    layer = smooth_layer(cropped(dose, size_gy > step_gy / 2), math.floor(lowest_gy / step_gy) * step_gy, step_gy)
    return layer | {"outside": 0, "whole": _placed(dose.grid)}


def category_layer(codes: Image) -> Json:
    """Whole numbers, with 0 for nothing. Beyond the budget, each block shows its highest."""
    codes = cropped(codes, codes.values_zyx > 0)
    factors, grid = _coarsened(codes.grid, MAX_CATEGORY_VOXELS)
    values = codes.values_zyx
    for axis in np.flatnonzero(factors > 1):
        values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], factors[axis]), axis)
    return _encoded(grid, values) | {"offset": 0, "step": 1}


def _coarsened(grid: Grid, budget_voxels: int) -> tuple[np.ndarray, Grid]:
    """Block lengths in z, y and x, grown along the finest axes first, and the grid of those blocks."""
    factors, shape = np.ones(3, int), np.array(grid.shape_zyx)
    while math.prod(counts := -(-shape // factors)) > budget_voxels:
        spacing_mm = np.where(counts > 1, factors * grid.spacing_xyz_mm[::-1], np.inf)
        factors += spacing_mm < 1.05 * spacing_mm.min()
    spacing_xyz_mm, origin_mm = factors[::-1] * grid.spacing_xyz_mm, grid.to_mm((factors[::-1] - 1) / 2)
    return factors, replace(
        grid, shape_zyx=as_index(counts), spacing_xyz_mm=as_vector(spacing_xyz_mm), origin_xyz_mm=as_vector(origin_mm)
    )


def _encoded(grid: Grid, codes_zyx: np.ndarray) -> Json:
    """Differences between neighbours, all low bytes and then all high bytes, deflate to a fraction of the codes."""
    differences = np.diff(codes_zyx.astype(np.uint16).ravel(), prepend=np.uint16(0)).astype("<u2", copy=False)
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    packed = deflate.compress(differences.view(np.uint8).reshape(-1, 2).T.tobytes()) + deflate.flush()
    return _placed(grid) | {"data": base64.b64encode(packed).decode()}


def _placed(grid: Grid) -> Json:
    at_zero = grid.to_index((0, 0, 0))
    return {
        "shape_xyz": [int(count) for count in grid.shape_zyx[::-1]],
        "spacing_xyz_mm": [float(step) for step in grid.spacing_xyz_mm],
        "to_index": np.c_[(grid.to_index(np.eye(3)) - at_zero).T, at_zero].tolist(),
    }
