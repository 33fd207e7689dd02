"""The beam's-eye view: a frame, and a lattice of nodes in it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from beam3r.geometry.grid import Grid, Vector


@dataclass(frozen=True)
class BeamFrame:
    """Depth runs along the beam from the anchor. Height is z x depth, so it points against leaf travel."""

    anchor_mm: Vector
    direction_xy: tuple[float, float]
    handedness: int = 1  # -1 reverses height

    @property
    def axes(self) -> np.ndarray:
        """The depth and height axes as rows, in world coordinates."""
        x, y = self.direction_xy
        return np.array([[x, y, 0], [-y * self.handedness, x * self.handedness, 0]])

    def to_beam(self, points_mm: np.ndarray) -> np.ndarray:
        """Depth and height of world points, on the last axis."""
        return (points_mm - self.anchor_mm) @ self.axes.T

    def to_world(self, depth_height_mm: np.ndarray) -> np.ndarray:
        return depth_height_mm @ self.axes + self.anchor_mm


@dataclass(frozen=True)
class Axis:
    """Evenly spaced nodes."""

    start: float
    step: float
    count: int

    @classmethod
    def covering(cls, low: float, high: float, step: float, multiple: int = 1, least: int = 1) -> "Axis":
        """Nodes on whole multiples of `step` that span low to high, with a count that `multiple` divides."""
        first, last = math.floor(low / step), math.ceil(high / step)
        count = multiple * math.ceil(max(last - first + 1, least) / multiple)
        return cls((first - (count - (last - first + 1)) // 2) * step, step, count)

    @classmethod
    def snapped(cls, low: float, high: float, step: float, multiple: int, least: int = 1) -> "Axis":
        """The same, but in whole groups of `multiple` nodes from zero, so that all such axes pool alike."""
        first = multiple * math.floor(low / step / multiple)
        return cls(first * step, step, multiple * math.ceil(max(high / step - first + 1, least) / multiple))

    def widened(self, low: float, high: float) -> tuple["Axis", int, int]:
        """With more nodes, to span low to high too; and how many it gained before and after."""
        before, after = (max(math.ceil(gap / self.step), 0) for gap in (self.start - low, high - self.end))
        return Axis(self.start - before * self.step, self.step, before + self.count + after), before, after

    @property
    def end(self) -> float:
        return self.start + self.step * (self.count - 1)

    def nodes(self, device: torch.device) -> Tensor:
        return torch.linspace(self.start, self.end, self.count, device=device)

    def halved(self) -> "Axis":
        """Two nodes in each cell."""
        return Axis(self.start - self.step / 4, self.step / 2, 2 * self.count)

    def subdivided(self) -> "Axis":
        """These nodes, and one after each."""
        return Axis(self.start, self.step / 2, 2 * self.count)

    def pooled(self, cells: int) -> "Axis":
        """One node in each whole group of cells."""
        return Axis(self.start + self.step * (cells - 1) / 2, self.step * cells, self.count // cells)


@dataclass(frozen=True)
class Lattice:
    """Tensors on a lattice are (depth, height, slice).

    Depth and height are in millimetres. The third axis counts slices of the patient's grid, which snaps every
    plane of nodes to a slice and lets one set of in-plane spline taps serve them all.
    """

    frame: BeamFrame
    depth_mm: Axis
    height_mm: Axis
    slices: Axis

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.depth_mm.count, self.height_mm.count, self.slices.count

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.depth_mm, self.height_mm, self.slices

    def to_grid(self, grid: Grid) -> np.ndarray:
        """The 3 x 3 affine from (depth node, height node, 1) to (y index, x index, 1) of an axial grid."""
        depth, height = self.depth_mm, self.height_mm
        corner_mm = np.array([depth.start, height.start]) + np.array([[depth.step, 0], [0, height.step], [0, 0]])
        along, across, origin = grid.to_index(self.frame.to_world(corner_mm))[:, 1::-1]
        return np.r_[np.c_[along - origin, across - origin, origin], [[0, 0, 1]]]

    def anchor_slice(self, grid: Grid) -> float:
        return float(grid.to_index(self.frame.anchor_mm)[2])

    def z_mm(self, grid: Grid, device: torch.device) -> Tensor:
        """Each plane's z above the anchor."""
        slices, slice_mm = self.slices, grid.spacing_xyz_mm[2]
        start_mm = (slices.start - self.anchor_slice(grid)) * slice_mm
        return Axis(start_mm, slices.step * slice_mm, slices.count).nodes(device)
