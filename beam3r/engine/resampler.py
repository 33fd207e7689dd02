"""Evaluating the spline terms of a dose map at voxel centres, in the smallest box that holds them."""

import numpy as np
import torch
from torch import Tensor

from beam3r.geometry.grid import Grid, Index, as_index
from beam3r.geometry.lattice import Axis, Lattice
from beam3r.kernels.slices import to_slices
from beam3r.kernels.spline import basis, sample
from beam3r.kernels.transfer import HOST, download, upload
from beam3r.physics.view import Term

SPLINE_REACH = 2  # nodes


def _box(lattice: Lattice, grid: Grid, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The first and last voxel (z, y, x) around a range of nodes."""
    corners = [[depth, height, 1] for depth in (low[0], high[0]) for height in (low[1], high[1])]
    yx = (np.array(corners) @ lattice.to_grid(grid).T)[:, :2]
    z = lattice.slices.start + lattice.slices.step * np.array([low[2], high[2]])
    return np.array([np.ceil([z[0], *yx.min(0)]), np.floor([z[1], *yx.max(0)])])


def survey(terms: list[Term]) -> Tensor:
    """What the host must know of a map: the near term's sum, then each coarse term's peak at each node of each axis."""
    near, *far = (term.coefficients.detach() for term in terms)
    lines = [line for values in far for line in (values.amax((1, 2)), values.amax((0, 2)), values.amax((0, 1)))]
    return torch.cat([near.sum()[None], *lines])


def _far_box(term: Term, grid: Grid, floor_gy: float, surveyed: np.ndarray) -> np.ndarray | None:
    """A B-spline never exceeds the coefficients within its reach, so they tell where it can exceed the floor."""
    last = np.subtract(term.lattice.shape, 1)
    if floor_gy <= 0:
        return _box(term.lattice, grid, 0 * last, last)
    above = [np.flatnonzero(line > floor_gy) for line in np.split(surveyed, np.cumsum(term.lattice.shape[:2]))]
    if len(above[0]) == 0:
        return None
    low, high = np.array([nodes[[0, -1]] for nodes in above]).T
    return _box(term.lattice, grid, np.maximum(low - SPLINE_REACH, 0), np.minimum(high + SPLINE_REACH, last))


def _in_plane(term: Term, grid: Grid, box: np.ndarray, first_node: int, nodes: int) -> Tensor:
    """The term at the box's (y, x) columns, for a range of its own slices."""
    _, rows, columns = shape = as_index(box[1] - box[0] + 1)
    affine = np.linalg.inv(term.lattice.to_grid(grid.crop(as_index(box[0]), shape)))
    return sample(term.coefficients, affine, (rows, columns, nodes), first_node)


def _far_parts(term: Term, grid: Grid, box: np.ndarray) -> tuple[Tensor, Tensor]:
    """The term's own planes at the box's columns, and the spline weights that give the box's slices from them."""
    slices, device = term.lattice.slices, term.coefficients.device
    wanted = Axis((box[0, 0] - slices.start) / slices.step, 1 / slices.step, int(box[1, 0] - box[0, 0]) + 1)
    low, high = np.clip([wanted.start - 1, wanted.end + 1], 0, slices.count - 1)
    nodes = Axis.covering(low, high, 1)
    columns = _in_plane(term, grid, box, round(nodes.start), nodes.count)
    return columns, upload(basis(wanted.nodes(HOST)[:, None] - nodes.nodes(HOST)), device)


def resample(
    terms: list[Term], grid: Grid, floor_gy: float = 0.0, surveyed: np.ndarray | None = None
) -> tuple[Index, Tensor] | None:
    """The sum of a near term and any coarse ones as a box (z, y, x) of `grid`, and that box's first voxel.

    Voxels outside the box have at most `floor_gy`. Gradients reach the coefficients. Without the terms'
    `survey`, a GPU is waited for.
    """
    near, *far = terms
    if surveyed is None:
        (surveyed,) = download([survey(terms)])
    last_node, last_voxel = np.subtract(near.lattice.shape, 1), np.subtract(grid.shape_zyx, 1)
    peaks = np.split(surveyed[1:], np.cumsum([sum(term.lattice.shape) for term in far], dtype=int))
    boxes = [
        _box(near.lattice, grid, 0 * last_node, last_node),
        *(_far_box(term, grid, floor_gy / len(far), own) for term, own in zip(far, peaks, strict=False)),
    ]
    clipped = [None if b is None else np.array([b[0].clip(min=0), np.minimum(b[1], last_voxel)], int) for b in boxes]
    inside = [box if box is not None and (box[0] <= box[1]).all() else None for box in clipped]
    if not (found := [box for box in inside if box is not None]):
        return None
    whole = np.array([np.min(found, axis=(0, 1)), np.max(found, axis=(0, 1))])
    slices, rows, columns = as_index(whole[1] - whole[0] + 1)
    nothing = near.coefficients.new_zeros
    parts = [_far_parts(term, grid, whole) for term in far] or [(nothing(rows, columns, 0), nothing(slices, 0))]
    far_yxn, weights = parts[0] if len(parts) == 1 else [torch.cat(each, dim=-1) for each in zip(*parts, strict=True)]
    near_yxz, near_start = nothing(0, 0, 0), whole[0]
    if (box := inside[0]) is not None:
        first, last = box[:, 0] - round(near.lattice.slices.start)
        near_yxz, near_start = _in_plane(near, grid, box, int(first), int(last - first) + 1), box[0]
    return as_index(whole[0]), to_slices(far_yxn, weights, near_yxz, as_index(near_start - whole[0]))


def coverage(term: Term) -> Term:
    """A term that is one wherever the given one is defined."""
    return Term(term.lattice, torch.ones_like(term.coefficients))
