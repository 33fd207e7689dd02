"""The gamma test of a dose against a reference, on any two grids."""

import math
from dataclasses import dataclass

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.boxes import bounding_box
from beam3r.geometry.grid import Grid, Image, as_index, as_vector
from beam3r.geometry.sampling import SAME_POINT_MM, index_map, sample

TURNED_VOXELS = 2**23

Axes = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class GammaCriteria:
    """The defaults are the challenge's. The cutoff, and a global dose criterion, are relative to the prescription."""

    dose_percent: float = 1.0
    distance_mm: float = 1.0
    local: bool = True
    cutoff_percent: float = 10.0

    def __post_init__(self) -> None:
        for name in ("dose_percent", "distance_mm", "cutoff_percent"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"gamma {name}: expected a positive number, got {getattr(self, name)}")

    def __str__(self) -> str:
        kind = "local" if self.local else "global"
        return f"{kind} {self.dose_percent:g} %/{self.distance_mm:g} mm above {self.cutoff_percent:g} %"


def gamma_pass_percent(
    reference_zyx: np.ndarray, predicted_zyx: np.ndarray, grid: Grid, prescription_gy: float, criteria: GammaCriteria
) -> float:
    """The share of all reference voxels above the cutoff that pass."""
    return pass_percent(
        *gamma_passes(Image(grid, reference_zyx), Image(grid, predicted_zyx), prescription_gy, criteria)
    )


def pass_percent(scored: np.ndarray, passed: np.ndarray) -> float:
    return float(100 * np.count_nonzero(passed) / np.count_nonzero(scored)) if scored.any() else math.nan


def gamma_passes(
    reference: Image, dose: Image, prescription_gy: float, criteria: GammaCriteria
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the reference voxels above the cutoff, and of those that pass. One that finds no match fails.

    The dose is searched on its own grid, which must hold all those voxels.
    """
    from beam3r.evaluation.gamma_search import find_matches  # Numba is slow to import

    scored = reference.values_zyx >= np.float64(criteria.cutoff_percent / 100 * prescription_gy)
    passed = np.zeros_like(scored)
    if not scored.any():
        return scored, passed
    box = bounding_box(scored)
    reference_gy = np.where(scored[box], reference.values_zyx[box].astype(float), np.nan)
    points = reference.grid.crop(as_index([axis.start for axis in box]), as_index(reference_gy.shape))
    reference_axes, dose_axes, dose_gy = _on_common_axes(points, dose, criteria.distance_mm)
    wanted_gy = reference_gy.reshape([len(axis) for axis in reference_axes])
    level_gy = wanted_gy if criteria.local else np.full_like(wanted_gy, prescription_gy)
    criterion_gy = criteria.dose_percent / 100 * level_gy
    found = find_matches(reference_axes, wanted_gy, criterion_gy, dose_axes, dose_gy, criteria.distance_mm)
    passed[box] = found.reshape(reference_gy.shape)
    return scored, passed


def _on_common_axes(points: Grid, dose: Image, reach_mm: float) -> tuple[Axes, Axes, np.ndarray]:
    """Coordinates of the points and of the dose within their reach, along the same axes, and that dose.

    Distances do not depend on orientation, so the coordinates are the dose's own, which ascend.
    """
    step, start = index_map(points, dose.grid)
    spacing_mm, order = np.array(dose.grid.spacing_xyz_mm[::-1]), abs(step).argmax(0)
    drift_mm = abs(step) * spacing_mm[:, None] * np.maximum(np.subtract(points.shape_zyx, 1), 1)
    drift_mm[order, range(3)] = 0
    if drift_mm.max() > SAME_POINT_MM:
        return _on_common_axes(points, _turned_to(points, dose, reach_mm), reach_mm)

    point_axes: list[np.ndarray] = []
    dose_axes, taken = [], []
    for axis, (theirs, count) in enumerate(zip(order, points.shape_zyx, strict=True)):
        index = start[theirs] + step[theirs, axis] * np.arange(count)
        last, margin = dose.grid.shape_zyx[theirs] - 1, reach_mm / spacing_mm[theirs] + 1
        nodes = np.arange(max(math.floor(index.min() - margin), 0), min(math.ceil(index.max() + margin), last) + 1)
        places = nodes.astype(float)
        if last == 0:
            if count == 1 and (point_axes or axis < 2):  # a lone slice is searched in 2D
                taken.append(nodes)
                continue
            nodes, places = np.array([0, 0]), np.array([-0.5, 0.5])  # it fills its thickness
        taken.append(nodes)
        dose_axes.append(places * spacing_mm[theirs])
        point_axes.append(index.clip(places[0], places[-1]) * spacing_mm[theirs])  # they may be out by a rounding
    dose_gy = dose.values_zyx.transpose(order)[np.ix_(*taken)].astype(float)
    return tuple(point_axes), tuple(dose_axes), dose_gy.reshape([len(axis) for axis in dose_axes])


def _turned_to(points: Grid, dose: Image, reach_mm: float) -> Image:
    """An oblique dose, on a grid that passes through the points and is twice as fine as its own, if that fits."""
    spacing_mm = np.array(points.spacing_xyz_mm)
    volume_mm3 = np.prod(spacing_mm * np.subtract(points.shape_zyx[::-1], 1) + 2 * reach_mm)
    wanted_mm = max(min(dose.grid.spacing_xyz_mm) / 2, np.cbrt(volume_mm3 / TURNED_VOXELS))
    parts = np.ceil(spacing_mm / wanted_mm)
    margin = np.ceil(reach_mm * parts / spacing_mm)
    shape_xyz = parts * np.subtract(points.shape_zyx[::-1], 1) + 1 + 2 * margin
    origin_mm = points.to_mm(-margin / parts)
    grid = Grid(as_index(shape_xyz[::-1]), as_vector(spacing_mm / parts), as_vector(origin_mm), points.direction)
    return Image(grid, sample(dose, grid, reach_voxels=math.inf))
