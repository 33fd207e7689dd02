"""The far field of a photon beam: scattered photons, and the longest electron tracks in lung."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from beam3r.geometry.grid import Grid, as_index, as_vector
from beam3r.geometry.lattice import Axis, Lattice
from beam3r.physics.view import Anatomy, Spline, Term, gaussian, perceptron

BLOCK = 6  # voxels along each side of a far-field cell
POOL = 4  # nodes of the near lattice along each side of a source cell
KERMA_PER_RELEASED = 3.5  # the source is one electron group, and the lobes are shares of the whole
REACH_MM = 260.0  # beyond the field; scatter has fallen below 1e-4 of the peak by then
NEIGHBOURHOODS_MM = (18.0, 45.0)
# Gaussian lobes before fitting: share of the primary dose, width and forward shift in mm, and whether fed by lung only.
LOBES = ((0.03, 8, 8, 0), (0.06, 16, 20, 0), (0.12, 32, 35, 0), (0.15, 60, 40, 0), (0.1, 110, 20, 0), (0.2, 22, 15, 1))


def coarsened(values_zyx: Tensor, grid: Grid) -> Spline:
    """Block averages, with a block of vacuum around each slice. As coefficients they are smoothed once more."""
    padding = [amount for count in grid.shape_zyx[::-1] for amount in (BLOCK, BLOCK + -count % BLOCK)]
    blocks = functional.avg_pool3d(functional.pad(values_zyx, [*padding[:4], 0, padding[5] - BLOCK])[None], BLOCK)[0]
    centre = (BLOCK - 1) / 2
    spacing_mm = as_vector([BLOCK * step for step in grid.spacing_xyz_mm])
    origin_mm = as_vector(grid.to_mm([centre - BLOCK, centre - BLOCK, centre]))
    return Spline(Grid(as_index(blocks.shape), spacing_mm, origin_mm), blocks.permute(1, 2, 0).contiguous())


def _spread(values: Tensor, along_depth: Tensor, along_height: Tensor, along_slices: Tensor) -> Tensor:
    """Apply one (target, source) matrix along each axis of a batch of volumes."""
    values = along_height[:, None] @ (values @ along_slices.mT[:, None])
    return (along_depth @ values.flatten(2)).unflatten(2, values.shape[2:])


class Scatter(nn.Module):
    """Gaussian lobes around every interaction, weighted by the tissue around the point that they reach."""

    from_lung: Tensor

    def __init__(self) -> None:
        super().__init__()
        rows = [[math.log(share), *[math.log(width)] * 3, shift / width, 0] for share, width, shift, _ in LOBES]
        self.lobes = nn.Parameter(torch.tensor(rows).flatten())
        self.surroundings = perceptron(6, 16, len(LOBES), layers=1)
        self.register_buffer("from_lung", torch.tensor([float(lobe[3]) for lobe in LOBES]), persistent=False)

    def forward(self, anatomy: Anatomy, near: Lattice, released: Tensor, density: Tensor) -> Term:
        assert anatomy.coarse
        grid, device = anatomy.coarse.grid, anatomy.device
        step_mm, slice_mm = grid.spacing_xyz_mm[0], anatomy.grid.spacing_xyz_mm[2]
        in_beam_mm = near.frame.to_beam(anatomy.outline_mm)
        depth_mm, height_mm = (
            Axis.covering(
                max(body_mm.min(), axis.start - REACH_MM) - 2 * step_mm,
                min(body_mm.max(), axis.end + REACH_MM) + 2 * step_mm,
                step_mm,
            )
            for body_mm, axis in zip(in_beam_mm.T, (near.depth_mm, near.height_mm), strict=True)
        )
        first = max((near.slices.start - REACH_MM / slice_mm) // BLOCK, -2)
        blocks = Axis.covering(first, min((near.slices.end + REACH_MM / slice_mm) // BLOCK, grid.shape_zyx[0] + 1), 1)
        far = Lattice(
            near.frame, depth_mm, height_mm, Axis(BLOCK * blocks.start + (BLOCK - 1) / 2, BLOCK, blocks.count)
        )
        around = anatomy.coarse.on(Lattice(near.frame, depth_mm, height_mm, blocks))

        lung = torch.exp(-3 * self.from_lung[:, None, None, None] * _pooled(density))
        sources = _pooled(released) * KERMA_PER_RELEASED * lung
        log_share, *log_widths, forward, sideways = self.lobes.view(len(LOBES), -1).T[:, :, None, None]
        to_far, blurs = [], []
        neighbourhoods = torch.tensor(NEIGHBOURHOODS_MM, device=device)[:, None, None]
        for source, target, unit_mm, log_width, shift in zip(
            (near.depth_mm, near.height_mm, near.slices),
            (far.depth_mm, far.height_mm, far.slices),
            (1, 1, slice_mm),
            log_widths,
            (forward, sideways, 0),
            strict=True,
        ):
            cells, nodes_mm, width_mm = source.pooled(POOL), unit_mm * target.nodes(device), log_width.exp()
            offset_mm = nodes_mm[:, None] - unit_mm * cells.nodes(device) - shift * width_mm
            to_far.append(gaussian(offset_mm, width_mm**2) * cells.step * unit_mm)
            blurs.append(gaussian(nodes_mm[:, None] - nodes_mm, neighbourhoods**2) * step_mm)
        lobes = _spread(sources, to_far[0] * log_share.exp(), *to_far[1:])

        nearby, wider = _spread(around.expand(2, -1, -1, -1), *blurs)
        crossed = nearby.cumsum(0) * (step_mm / 200)
        closeness = (lobes[[1, 2]] / (lobes[[3, 4]] + 1e-9)).detach().log1p()
        gains = self.surroundings(torch.stack([around, nearby, wider, crossed, *closeness], dim=-1))
        return Term(far, (lobes * gains.movedim(-1, 0).exp()).sum(0))


def _pooled(values: Tensor) -> Tensor:
    planes, rows, slices = (count // POOL for count in values.shape)
    blocks = values.view(planes, POOL, -1).sum(1).view(planes, rows, POOL, -1).sum(2)
    return blocks.view(planes, rows, slices, POOL).sum(3) / POOL**3
