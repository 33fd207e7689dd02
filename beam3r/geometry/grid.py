"""Voxel grids, and values on them. Grid owns every conversion between indices and millimetres."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from beam3r.errors import InputError

Vector = tuple[float, float, float]
Index = tuple[int, int, int]
IDENTITY = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
RAS_SIGNS = np.array([-1.0, -1.0, 1.0])  # from RAS to LPS, and back


def as_vector(values: ArrayLike) -> Vector:
    x, y, z = np.asarray(values, float).tolist()
    return x, y, z


def as_index(values: ArrayLike) -> Index:
    z, y, x = np.asarray(values, int).tolist()
    return z, y, x


def box_at(start_zyx: Index, shape_zyx: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(first, first + count) for first, count in zip(start_zyx, shape_zyx, strict=True))


@dataclass(frozen=True)
class Grid:
    """Voxel centres in LPS millimetres, as ITK defines them. `direction` is row-major; its columns are the axes."""

    shape_zyx: Index
    spacing_xyz_mm: Vector
    origin_xyz_mm: Vector = (0.0, 0.0, 0.0)
    direction: tuple[float, ...] = IDENTITY

    def __post_init__(self) -> None:
        if len(self.shape_zyx) != 3 or min(self.shape_zyx) < 1:
            raise InputError(f"size: expected three positive lengths, got {self.shape_zyx[::-1]}")
        if not (np.isfinite(self.spacing_xyz_mm).all() and min(self.spacing_xyz_mm) > 0):
            raise InputError(f"spacing: expected positive millimetres, got {self.spacing_xyz_mm}")
        if not np.isfinite(self.origin_xyz_mm).all():
            raise InputError(f"origin: expected finite millimetres, got {self.origin_xyz_mm}")
        if not np.allclose(self.axes.T @ self.axes, np.eye(3), atol=1e-3):
            raise InputError(f"direction: the axes are not perpendicular unit vectors, got {self.direction}")

    @classmethod
    def from_axes(
        cls, shape_zyx: Index, axes: ArrayLike, spacing_xyz_mm: ArrayLike, origin_xyz_mm: ArrayLike
    ) -> "Grid":
        """`axes` are columns. A negative spacing is a flip."""
        spacing_mm = np.asarray(spacing_xyz_mm, float)
        direction = np.reshape(axes, (3, 3)) * np.where(spacing_mm < 0, -1.0, 1.0) + 0.0  # leaves no negative zero
        return cls(shape_zyx, as_vector(abs(spacing_mm)), as_vector(origin_xyz_mm), tuple(direction.ravel().tolist()))

    @property
    def corners_mm(self) -> np.ndarray:
        """The eight outer corners of the outermost voxels."""
        return self.to_mm(np.array(list(itertools.product((0, 1), repeat=3))) * self.shape_zyx[::-1] - 0.5)

    @property
    def axes(self) -> np.ndarray:
        """The world direction of each index axis, as columns."""
        return np.reshape(self.direction, (3, 3))

    def to_mm(self, index_xyz: ArrayLike) -> np.ndarray:
        """World points of continuous indices, on the last axis."""
        return (np.asarray(index_xyz) * self.spacing_xyz_mm) @ self.axes.T + self.origin_xyz_mm

    def to_index(self, point_mm: ArrayLike) -> np.ndarray:
        """Continuous x, y, z indices of world points, on the last axis."""
        return (np.asarray(point_mm) - self.origin_xyz_mm) @ np.linalg.inv(self.axes).T / self.spacing_xyz_mm

    def crop(self, start_zyx: Index, shape_zyx: Index) -> "Grid":
        return replace(self, shape_zyx=shape_zyx, origin_xyz_mm=as_vector(self.to_mm(start_zyx[::-1])))

    def turned(self, matrix: np.ndarray) -> "Grid":
        """The same voxels after a rotation about the world's origin."""
        return self.from_axes(self.shape_zyx, matrix @ self.axes, self.spacing_xyz_mm, matrix @ self.origin_xyz_mm)


@dataclass(frozen=True, eq=False)
class Image:
    """Values on a whole grid: HU for a CT, Gy for a dose."""

    grid: Grid
    values_zyx: np.ndarray
    made_with: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # see io.made_with

    def __post_init__(self) -> None:
        if self.values_zyx.shape != self.grid.shape_zyx:
            raise InputError(f"image values: expected shape {self.grid.shape_zyx}, got {self.values_zyx.shape}")

    @property
    def patient_position(self) -> str | None:
        """As its DICOM series states it. It travels with `made_with`, and so into the files that we write."""
        return self.made_with.get("position")


@dataclass(frozen=True, eq=False)
class Patch:
    """One dose map: C-contiguous float32 Gy in a box of the grid, and zero outside it. The box may be empty."""

    start_zyx: Index
    values_zyx: np.ndarray

    @classmethod
    def empty(cls) -> "Patch":
        return cls((0, 0, 0), np.zeros((0, 0, 0), np.float32))

    @property
    def box(self) -> tuple[slice, ...]:
        return box_at(self.start_zyx, self.values_zyx.shape)

    def expand(self, grid: Grid) -> np.ndarray:
        whole = np.zeros(grid.shape_zyx, np.float32)
        whole[self.box] = self.values_zyx
        return whole
