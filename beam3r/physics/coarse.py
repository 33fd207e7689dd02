"""Coarser lattices around a photon beam, and moving energy onto them."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from beam3r.geometry.grid import Grid, as_index, as_vector
from beam3r.geometry.lattice import Axis, Lattice
from beam3r.physics.view import Anatomy, Spline

MIDDLE_BLOCK, FAR_BLOCK = 2, 6  # voxels along each side of a cell
BEYOND_BODY_MM = 16.0
FAR_REACH_MM = 260.0  # beyond the field; scatter has fallen below 1e-4 of the peak by then


def coarsened(values_zyx: Tensor, grid: Grid, block: int) -> Spline:
    """Block averages, with a block of vacuum around each slice. As coefficients they are smoothed once more."""
    padding = [amount for count in grid.shape_zyx[::-1] for amount in (block, block + -count % block)]
    blocks = functional.avg_pool3d(functional.pad(values_zyx, [*padding[:4], 0, padding[5] - block])[None], block)[0]
    centre = (block - 1) / 2
    spacing_mm = as_vector([block * step for step in grid.spacing_xyz_mm])
    origin_mm = as_vector(grid.to_mm([centre - block, centre - block, centre]))
    return Spline(Grid(as_index(blocks.shape), spacing_mm, origin_mm), blocks.permute(1, 2, 0).contiguous())


def density_on(anatomy: Anatomy, lattice: Lattice) -> Tensor:
    """For a lattice whose planes lie in the middle of blocks of slices."""
    block = round(lattice.slices.step)
    blocks = Axis((lattice.slices.start - (block - 1) / 2) / block, 1, lattice.slices.count)
    return anatomy.coarse[block].on(Lattice(lattice.frame, lattice.depth_mm, lattice.height_mm, blocks))


def middle_lattice(anatomy: Anatomy, near: Lattice, margin_mm: float) -> tuple[Lattice, list[int]]:
    """The near lattice's pooled cells and a margin, but little beyond the body; and that margin as padding."""
    body_mm, margin = near.frame.to_beam(anatomy.outline_mm), margin_mm / anatomy.grid.spacing_xyz_mm[2]
    (first_mm, lowest_mm), (last_mm, highest_mm) = body_mm.min(0) - BEYOND_BODY_MM, body_mm.max(0) + BEYOND_BODY_MM
    heights_mm = max(near.height_mm.start - margin_mm, lowest_mm), min(near.height_mm.end + margin_mm, highest_mm)
    slices = max(near.slices.start - margin, -4), min(near.slices.end + margin, anatomy.grid.shape_zyx[0] + 4)
    spans = (first_mm, last_mm), heights_mm, slices
    widened = [axis.pooled(MIDDLE_BLOCK).widened(*span) for axis, span in zip(near.axes, spans, strict=True)]
    return Lattice(near.frame, *(axis for axis, _, _ in widened)), [n for _, *ends in widened[::-1] for n in ends]


def far_lattice(anatomy: Anatomy, near: Lattice) -> Lattice:
    """Over the whole body, as far as scatter reaches."""
    grid, reach = anatomy.coarse[FAR_BLOCK].grid, FAR_REACH_MM / anatomy.grid.spacing_xyz_mm[2]
    step_mm = grid.spacing_xyz_mm[0]
    depth_mm, height_mm = (
        Axis.covering(
            max(body_mm.min(), axis.start - FAR_REACH_MM) - 2 * step_mm,
            min(body_mm.max(), axis.end + FAR_REACH_MM) + 2 * step_mm,
            step_mm,
        )
        for body_mm, axis in zip(near.frame.to_beam(anatomy.outline_mm).T, near.axes, strict=False)
    )
    first = max((near.slices.start - reach) // FAR_BLOCK, -2)
    blocks = Axis.covering(first, min((near.slices.end + reach) // FAR_BLOCK, grid.shape_zyx[0] + 1), 1)
    slices = Axis(FAR_BLOCK * blocks.start + (FAR_BLOCK - 1) / 2, FAR_BLOCK, blocks.count)
    return Lattice(near.frame, depth_mm, height_mm, slices)


def pooled(values: Tensor, side: int) -> Tensor:
    """The means of cubes of nodes, over the last three axes."""
    for axis in -3, -2, -1:  # adding whole planes and rows is much faster than PyTorch's pooling
        values = reduce(torch.add, values.unflatten(axis, (-1, side)).unbind(axis))
    return values / side**3


def spread(values: Tensor, along_depth: Tensor, along_height: Tensor, along_slices: Tensor) -> Tensor:
    """Apply one (target, source) matrix along each axis of a batch of volumes."""
    values = along_height[:, None] @ (values @ along_slices.mT[:, None])
    return (along_depth @ values.flatten(2)).unflatten(2, values.shape[2:])


def handed_over(energy: Tensor, source: Lattice, target: Lattice) -> Tensor:
    """Energy per volume on a coarser lattice. Each cell's goes to its nearest nodes, and keeps its centre."""
    matrices = []
    for fine, coarse in zip(source.axes, target.axes, strict=True):
        steps = (coarse.nodes(energy.device)[:, None] - fine.nodes(energy.device)) / coarse.step
        matrices.append((1 - steps.abs()).clamp_(min=0).mul_(fine.step / coarse.step)[None])
    return spread(energy, *matrices)
