"""Moving values between an image of any orientation and spacing, and the axial grid that a model computes on."""

import itertools
from typing import Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline
from torch import Tensor

from beam3r.errors import InputError
from beam3r.geometry.grid import IDENTITY, Grid, Index, Vector, as_index, as_vector
from beam3r.geometry.oblique import Averaging, along

SAME_MM = 0.02  # grids whose far ends differ by less than this are one grid
MAX_AXIS_VOXELS = 2**14  # an axis is regridded by a dense matrix
SPLINE_REACH_CELLS = 4  # a cubic spline's weights fall below 0.5 % here
RINGING_CELLS = 2  # around a box, where its spline still counts
LEAN_CELLS = 0.5  # of the model's finest spacing; oblique voxels that lean further are split

Values = TypeVar("Values", np.ndarray, Tensor)


class Orientation:
    """The flips and transposition that bring an image's axes nearest to LPS. They lose nothing."""

    def __init__(self, stored: Grid) -> None:
        order = max(itertools.permutations(range(3)), key=lambda p: abs(stored.axes[range(3), p]).sum())
        signs = np.where(stored.axes[range(3), order] < 0, -1, 1)
        self._order_zyx = [2 - axis for axis in order[::-1]]
        self._flipped_zyx = tuple(2 - axis for axis in range(3) if signs[axis] < 0)
        first = np.zeros(3)
        first[list(order)] = (signs < 0) * (np.take(stored.shape_zyx[::-1], order) - 1)
        self.grid = Grid(
            as_index(np.take(stored.shape_zyx, self._order_zyx)),
            as_vector(np.take(stored.spacing_xyz_mm, order)),
            as_vector(stored.to_mm(first)),
            tuple((stored.axes[:, order] * signs).ravel().tolist()),
        )

    def from_stored(self, values: Values) -> Values:
        if isinstance(values, Tensor):
            return values.permute(self._order_zyx).flip(self._flipped_zyx).contiguous()
        return np.flip(values.transpose(self._order_zyx), self._flipped_zyx)

    def to_stored(self, start_zyx: Index, values: Values) -> tuple[Index, Values]:
        from_end = np.subtract(self.grid.shape_zyx, values.shape) - start_zyx
        back = np.argsort(self._order_zyx)
        start = as_index(np.where(np.isin(range(3), self._flipped_zyx), from_end, start_zyx)[back])
        if isinstance(values, Tensor):
            return start, values.flip(self._flipped_zyx).permute(back.tolist()).contiguous()
        return start, np.ascontiguousarray(np.flip(values, self._flipped_zyx).transpose(back))


class Regridding(Protocol):
    grid: Grid  # the model's: along the LPS axes, at its spacing, and covering the image

    def to_model(self, values_zyx: Tensor) -> Tensor: ...

    def to_image(self, start_zyx: Index, values_zyx: Tensor) -> tuple[Index, Tensor]:
        """A box of the model's grid as a box of the image's."""
        ...


def is_aligned(upright: Grid) -> bool:
    size_mm = np.multiply(upright.shape_zyx[::-1], upright.spacing_xyz_mm)
    return bool(abs((upright.axes - np.eye(3)) * size_mm).max() < SAME_MM)


def regridding(image: Grid, spacing_xyz_mm: Vector, within_mm: ArrayLike | None = None) -> Regridding:
    """For an upright image. If it is oblique, the model's grid may leave out what is not `within_mm` two corners."""
    if (longest := max(image.shape_zyx)) > MAX_AXIS_VOXELS:
        raise InputError(f"size: {longest:,} voxels along one axis are more than the limit of {MAX_AXIS_VOXELS:,}")
    return _Aligned(image, spacing_xyz_mm) if is_aligned(image) else _Oblique(image, spacing_xyz_mm, within_mm)


class TurnedRegridding:
    """For an upright image that the model sees after a rotation.

    The rotation's quarter turns lose nothing. They are made on the model's side, where there may be far fewer voxels.
    """

    def __init__(self, image: Grid, spacing_xyz_mm: Vector, turn: np.ndarray, within_mm: ArrayLike | None) -> None:
        turned = image.turned(turn)
        quarters = np.rint(Orientation(turned).grid.axes.T @ turned.axes)
        self._rest = regridding(
            turned.turned(quarters.T),
            as_vector(spacing_xyz_mm @ abs(quarters)),
            None if within_mm is None else within_mm @ quarters,
        )
        self._quarters = Orientation(self._rest.grid.turned(quarters))
        self.grid = self._quarters.grid

    def to_model(self, values_zyx: Tensor) -> Tensor:
        return self._quarters.from_stored(self._rest.to_model(values_zyx))

    def to_image(self, start_zyx: Index, values_zyx: Tensor) -> tuple[Index, Tensor]:
        return self._rest.to_image(*self._quarters.to_stored(start_zyx, values_zyx))


def _box_around(grid: Grid, points_mm: ArrayLike) -> tuple[Index, Index]:
    """The first voxel and the shape of the grid's box around these points, or else of the nearest that it has."""
    points_zyx = grid.to_index(points_mm)[:, ::-1]
    low, high = np.rint([points_zyx.min(0), points_zyx.max(0)]).clip(0, np.subtract(grid.shape_zyx, 1))
    return as_index(low), as_index(high - low + 1)


def _covering(image: Grid, spacing_xyz_mm: Vector) -> Grid:
    """Voxels are added to the upright image's in pairs, so that a small tilt moves none of them."""
    low_mm, high_mm = image.corners_mm.min(0), image.corners_mm.max(0)
    upright, count = (
        np.ceil((size_mm - 3 * SAME_MM) / spacing_xyz_mm).clip(1)
        for size_mm in (np.multiply(image.shape_zyx[::-1], image.spacing_xyz_mm), high_mm - low_mm)
    )
    count += (count - upright) % 2
    origin_mm = (low_mm + high_mm - (count - 1) * spacing_xyz_mm) / 2
    return Grid(as_index(count[::-1]), spacing_xyz_mm, as_vector(origin_mm), IDENTITY)


class _Aligned:
    """One matrix for each axis whose spacing differs. Both directions give averages over the new voxels."""

    def __init__(self, image: Grid, spacing_xyz_mm: Vector) -> None:
        self.grid = _covering(image, spacing_xyz_mm)
        self._matrices: dict[int, tuple[Tensor, Tensor]] = {}
        for axis, (ours, theirs) in enumerate(zip(self.grid.shape_zyx, image.shape_zyx, strict=True)):
            our_mm, their_mm = spacing_xyz_mm[2 - axis], image.spacing_xyz_mm[2 - axis]
            if ours == theirs and abs(our_mm - their_mm) * ours < SAME_MM:
                continue
            our_edges = (np.arange(ours + 1) - ours / 2) * our_mm
            their_edges = (np.arange(theirs + 1) - theirs / 2) * their_mm
            # Tissue is uniform within a voxel, as Monte Carlo has it. Dose is smooth, so its running sum is splined.
            overlap = np.diff(our_edges[:, None].clip(their_edges[:-1], their_edges[1:]), axis=0) / our_mm
            running = CubicSpline(our_edges, np.tri(ours + 1, ours, -1) * our_mm, bc_type="natural")
            back = np.diff(running(their_edges), axis=0) / their_mm
            distance_mm = abs((their_edges[:-1] + their_mm / 2)[:, None] - (our_edges[:-1] + our_mm / 2))
            back *= distance_mm < SPLINE_REACH_CELLS * our_mm + their_mm / 2
            back /= back.sum(1, keepdims=True)
            self._matrices[axis] = torch.from_numpy(overlap).float(), torch.from_numpy(back).float()

    def to_model(self, values_zyx: Tensor) -> Tensor:
        # Shrinking before stretching keeps every step no larger than the larger of the two grids.
        for axis in sorted(self._matrices, key=self._growth):
            values_zyx = along(self._matrices[axis][0], values_zyx, axis)
        return values_zyx

    def to_image(self, start_zyx: Index, values_zyx: Tensor) -> tuple[Index, Tensor]:
        start = list(start_zyx)
        for axis in sorted(self._matrices, key=self._growth, reverse=True):
            columns = self._matrices[axis][1][:, start[axis] : start[axis] + values_zyx.shape[axis]]
            rows = np.flatnonzero(columns.numpy().any(1))
            start[axis] = int(rows[0])
            values_zyx = along(columns[rows[0] : rows[-1] + 1], values_zyx, axis)
        return as_index(start), values_zyx

    def _growth(self, axis: int) -> float:
        ours, theirs = self._matrices[axis][0].shape
        return ours / theirs


class _Oblique:
    """The same averages, for an image that is turned against the model's grid."""

    def __init__(self, image: Grid, spacing_xyz_mm: Vector, within_mm: ArrayLike | None) -> None:
        self._image, self.grid = image, _covering(image, spacing_xyz_mm)
        if within_mm is not None:
            self.grid = self.grid.crop(*_box_around(self.grid, within_mm))
        lean_mm = LEAN_CELLS * min(spacing_xyz_mm)
        self._to_model = Averaging(image, self.grid, lean_mm, smooth=False)
        self._to_image = Averaging(self.grid, image, lean_mm, smooth=True)

    def to_model(self, values_zyx: Tensor) -> Tensor:
        return self._to_model((0, 0, 0), values_zyx, (0, 0, 0), self.grid.shape_zyx)

    def to_image(self, start_zyx: Index, values_zyx: Tensor) -> tuple[Index, Tensor]:
        reached = self.grid.crop(
            as_index(np.subtract(start_zyx, RINGING_CELLS)), as_index(np.add(values_zyx.shape, 2 * RINGING_CELLS))
        )
        start, shape = _box_around(self._image, reached.corners_mm)
        return start, self._to_image(start_zyx, values_zyx, start, shape)
