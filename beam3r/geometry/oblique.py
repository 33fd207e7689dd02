"""Averaging values from one grid over the voxels of another that is turned against it.

The turn is made as three passes, each of which shifts and stretches every line along one axis. A pass takes differences
of the line's running sum, so it conserves the total, and with no turn it is the averaging of aligned grids.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from beam3r.geometry.grid import Grid, Index, as_index, box_at
from beam3r.kernels.transfer import upload

SPLINE_POLE = math.sqrt(3) - 2  # the factor by which a cubic spline's weights fall with each cell
SPLINE_REACH = 5  # cells
TILE_CELLS = 64  # along each axis; bounds the working memory


class _Pass(NamedTuple):
    """Along `axis`, the new edge at the position u (z, y, x) lies at the old position `slopes` @ u + `offset`.

    Positions count cells from a grid's outer corner.
    """

    axis: int
    slopes: np.ndarray
    offset: float

    @property
    def moves_whole_cells(self) -> bool:
        """As along the axis of a turn, if the spacings agree there."""
        return bool((self.slopes == np.eye(3)[self.axis]).all()) and abs(self.offset - round(self.offset)) < 1e-6

    def span(self, ranges: np.ndarray) -> np.ndarray:
        """The old cells under these ranges of new ones. A range is a first cell and one past the last."""
        ends = self.slopes[:, None] * ranges
        return np.array([np.floor(ends.min(1).sum() + self.offset), np.ceil(ends.max(1).sum() + self.offset)], int)


class Averaging:
    """`source` is uniform within each voxel or, if `smooth`, the averages of a spline. The axes must be the nearest.

    A pass shifts a whole cell by one amount, so voxels are first split until none leans by more than `lean_mm`.
    """

    def __init__(self, source: Grid, target: Grid, lean_mm: float, smooth: bool) -> None:
        self._source, self._target, self._smooth = source, target, smooth
        self._reach = SPLINE_REACH if smooth else 0
        cosines_zyx = (source.axes.T @ target.axes).diagonal()[::-1]
        middle, first, last = np.argsort(cosines_zyx, kind="stable").tolist()  # the end passes stretch by 1 / cosine
        sines_zyx = np.sqrt((1 - cosines_zyx**2).clip(0))
        source_mm, target_mm = (np.array(grid.spacing_xyz_mm[::-1]) for grid in (source, target))
        self._source_splits, self._target_splits = (
            np.ceil(mm * sines_zyx / lean_mm).clip(1).astype(int) for mm in (source_mm, target_mm)
        )
        self._source_splits[first] = self._target_splits[last] = 1  # these passes integrate exactly along the axis
        finest_mm = np.minimum(source_mm / self._source_splits, target_mm / self._target_splits)
        self._tile_zyx = np.ceil(TILE_CELLS * finest_mm / target_mm).astype(int)

        probes_zyx = np.r_[np.zeros((1, 3)), np.eye(3)] / self._target_splits - 0.5
        found = (source.to_index(target.to_mm(probes_zyx[:, ::-1]))[:, ::-1] + 0.5) * self._source_splits
        to_source = np.r_[np.c_[(found[1:] - found[0]).T, found[0]], [[0, 0, 0, 1]]]
        to_mixed, self._passes = to_source.copy(), []  # mixed: the target's axes so far, and the source's others
        for axis in first, middle, last:
            to_mixed[axis] = np.eye(4)[axis]
            row = to_source[axis] @ np.linalg.inv(to_mixed)
            row = row.round(12)  # so that zeros and ones are exact
            self._passes.append(_Pass(axis, row[:3], row[3]))

    def __call__(self, start_zyx: Index, values_zyx: Tensor, target_start_zyx: Index, shape_zyx: Index) -> Tensor:
        """A box of the target, from a box of the source that has zeros around it."""
        averages = values_zyx.new_zeros(shape_zyx)
        for corner in itertools.product(*map(range, (0, 0, 0), shape_zyx, self._tile_zyx)):
            box = box_at(as_index(corner), as_index(np.minimum(self._tile_zyx, np.subtract(shape_zyx, corner))))
            ranges = np.array([[axis.start, axis.stop] for axis in box]) + np.array(target_start_zyx)[:, None]
            if (tile := self._tile(start_zyx, values_zyx, ranges)) is not None:
                averages[box] = tile
        return averages

    def _tile(self, start_zyx: Index, values_zyx: Tensor, target_ranges: np.ndarray) -> Tensor | None:
        wanted = target_ranges * self._target_splits[:, None]
        ranges, margin = wanted.copy(), np.array([-self._reach, self._reach])
        for step in reversed(self._passes):
            ranges[step.axis] = step.span(ranges) + margin
        filled = np.c_[start_zyx, np.add(start_zyx, values_zyx.shape)]
        needed = np.c_[ranges[:, 0] // self._source_splits, -(-ranges[:, 1] // self._source_splits)]
        needed += margin * (self._source_splits > 1)[:, None]
        if (needed[:, 1] <= filled[:, 0]).any() or (needed[:, 0] >= filled[:, 1]).any():
            return None
        ranges = needed.clip(filled[:, :1] - self._reach, filled[:, 1:] + self._reach)
        values = self._window(start_zyx, values_zyx, ranges).double()  # differences of running sums need the digits

        for axis in np.flatnonzero(self._source_splits > 1).tolist():
            splits = self._source_splits[axis]
            split = _Pass(axis, np.eye(3)[axis] / splits, 0.0)
            values = self._apply(split, values, ranges, ranges[axis] * splits)
        for step in self._passes:
            values = self._apply(step, values, ranges, wanted[step.axis])
        for axis in np.flatnonzero(self._target_splits > 1).tolist():
            values = values.unflatten(axis, (-1, self._target_splits[axis])).mean(axis + 1)
        return values

    def _window(self, start_zyx: Index, values_zyx: Tensor, ranges: np.ndarray) -> Tensor:
        """The source in these ranges. Beyond its grid it is mirrored, which makes a spline a natural one."""
        counts, cells = self._source.shape_zyx, []
        for (low, high), start, count in zip(ranges, start_zyx, counts, strict=True):
            folded = np.arange(low, high) % (2 * count)
            cells.append(np.minimum(folded, 2 * count - 1 - folded) - start)
        held = [own.clip(0, size - 1) for own, size in zip(cells, values_zyx.shape, strict=True)]
        values = functional.pad(values_zyx[tuple(slice(own.min(), own.max() + 1) for own in held)], (0, 1) * 3)
        for axis, (own, inside) in enumerate(zip(cells, held, strict=True)):
            index = np.where(own == inside, inside - inside.min(), values.shape[axis] - 1)  # or else the zero
            values = values.index_select(axis, upload(index, values.device, torch.int64))
        return values

    def _apply(self, step: _Pass, values: Tensor, ranges: np.ndarray, new_range: np.ndarray) -> Tensor:
        """The averages between the new edges. `ranges`, which says where `values` lie, is brought up to date."""
        axis, count = step.axis, values.shape[step.axis]
        if step.moves_whole_cells:
            shift, ranges[axis] = round(step.offset) - ranges[axis, 0], new_range
            low, high = (new_range + shift).tolist()
            before, after = max(-low, 0), max(high - count, 0)
            return functional.pad(values, (0, 0) * (2 - axis) + (before, after)).narrow(axis, low + before, high - low)
        edges = values.new_full((1, 1, 1), step.offset - ranges[axis, 0])
        ranges[axis] = new_range
        for other in sorted(np.flatnonzero(step.slopes).tolist(), key=axis.__eq__):
            low, high = ranges[other] + ((0, 1) if other == axis else 0.5)
            places = torch.arange(low, high, dtype=values.dtype, device=values.device)
            edges = edges + (step.slopes[other] * places).view([-1 if a == other else 1 for a in range(3)])
        cell = edges.clamp_(0, count).floor().clamp_(max=count - 1)
        shape = [edges.shape[axis] if other == axis else values.shape[other] for other in range(3)]
        part, cell = edges.sub_(cell), cell.long().expand(shape)  # lines that shift alike share their edges
        own = values.gather(axis, cell)
        before = functional.pad(values.cumsum(axis), (0, 0) * (2 - axis) + (1, 0)).gather(axis, cell)
        if self._smooth:  # the cubic through the running sum, whose slopes are the spline's values at the edges
            at_edges = along(_edge_weights(count), values, axis)
            left, right = (at_edges.narrow(axis, side, count).gather(axis, cell) - own for side in (0, 1))
            own = torch.addcmul(own, 1 - part, torch.lerp(left, -right, part))
        return torch.addcmul(before, part, own).diff(dim=axis) / step.slopes[axis]


def _edge_weights(count: int) -> np.ndarray:
    """From the averages of `count` cells to the values at their edges."""
    distance = abs(np.arange(count + 1)[:, None] - 0.5 - np.arange(count)).astype(int)
    weights = SPLINE_POLE ** np.arange(SPLINE_REACH - 1)
    return np.append(weights / (2 * weights.sum()), 0)[distance.clip(max=len(weights))]


def along(matrix: Tensor | np.ndarray, values: Tensor, axis: int) -> Tensor:
    """A matrix applied to every line along one axis."""
    matrix = upload(matrix, values.device, values.dtype)
    if axis == 0:
        return (matrix @ values.flatten(1)).unflatten(1, values.shape[1:])
    return matrix @ values if axis == 1 else values @ matrix.T
