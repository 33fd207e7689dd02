"""The far field of a photon beam: scattered photons, and the longest electron tracks in lung."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from beam3r.geometry.grid import Grid, as_index, as_vector
from beam3r.geometry.lattice import Axis, Lattice
from beam3r.kernels.sweep import GROUPS
from beam3r.kernels.transfer import upload
from beam3r.physics.view import Anatomy, Spline, Term, gaussian, perceptron

BLOCK = 6  # voxels along each side of a far-field cell
POOL = 4  # nodes of the near lattice along each side of a source cell
KERMA_PER_RELEASED = 3.5  # a source starts as one electron group, and the lobes are shares of the whole
REACH_MM = 260.0  # beyond the field; scatter has fallen below 1e-4 of the peak by then
NEIGHBOURHOODS_MM = (18.0, 45.0)
HIDDEN = 32
LOBES = (  # before fitting: share of the primary dose; width, forward and sideways shift in mm; fed by lung only
    (0.03, 8, 8, 0, 0),
    (0.06, 16, 20, 0, 0),
    (0.12, 32, 35, 0, 0),
    (0.15, 60, 40, 0, 0),
    (0.1, 110, 20, 0, 0),
    (0.2, 22, 15, 0, 1),
    (0.05, 9, 0, 28, 0),  # electrons that the field turns back onto the skin
    (0.05, 12, 8, 14, 1),
    (0.1, 20, 0, 0, 0),
    (0.1, 45, 80, 0, 0),
)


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
    """Gaussian lobes around every interaction, weighted by the tissue around their start and around their end."""

    from_lung: Tensor

    def __init__(self) -> None:
        super().__init__()
        rows = [
            [math.log(share), *[math.log(width)] * 3, forward / width, sideways / width]
            for share, width, forward, sideways, _ in LOBES
        ]
        self.lobes = nn.Parameter(torch.tensor(rows).flatten())
        # Scatter follows the diverging rays, so a lobe that lies ahead lies further from the beam's axis too.
        self.fanning = nn.Parameter(torch.tensor([lobe[2] / 1000 for lobe in LOBES]))
        self.feeds = nn.Parameter(torch.eye(GROUPS)[[0] * len(LOBES)].flatten())  # from each electron group
        self.origins = perceptron(27, HIDDEN, len(LOBES), layers=1)
        self.surroundings = perceptron(6 + 27, HIDDEN, len(LOBES), layers=1)
        self.register_buffer("from_lung", torch.tensor([float(lobe[-1]) for lobe in LOBES]), persistent=False)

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

        cell_density = _pooled(density)
        origins = (
            _by_cell(self.origins, _contrasts(cell_density)) - 3 * self.from_lung[:, None, None, None] * cell_density
        )
        sources = (
            torch.tensordot(KERMA_PER_RELEASED * self.feeds.view(-1, GROUPS), _pooled(released), 1) * origins.exp()
        )
        log_share, *log_widths, forward, sideways = self.lobes.view(len(LOBES), -1).T[:, :, None, None]
        to_far, blurs = [], []
        neighbourhoods = upload(NEIGHBOURHOODS_MM, device)[:, None, None]
        for source, target, unit_mm, log_width, shift, axis_node in zip(
            (near.depth_mm, near.height_mm, near.slices),
            (far.depth_mm, far.height_mm, far.slices),
            (1, 1, slice_mm),
            log_widths,
            (forward, sideways, 0),
            (None, 0.0, near.anchor_slice(anatomy.grid)),
            strict=True,
        ):
            cells, nodes_mm, width_mm = source.pooled(POOL), unit_mm * target.nodes(device), log_width.exp()
            offset_mm = nodes_mm[:, None] - unit_mm * cells.nodes(device) - shift * width_mm
            if axis_node is not None:
                offset_mm = offset_mm - self.fanning[:, None, None] * (unit_mm * (cells.nodes(device) - axis_node))
            to_far.append(gaussian(offset_mm, width_mm**2) * cells.step * unit_mm)
            blurs.append(gaussian(nodes_mm[:, None] - nodes_mm, neighbourhoods**2) * step_mm)
        lobes = _spread(sources, to_far[0] * log_share.exp(), *to_far[1:])

        nearby, wider = _spread(around.expand(2, -1, -1, -1), *blurs)
        crossed = nearby.cumsum(0) * (step_mm / 200)
        sizes = lobes[1:5].detach().abs()
        closeness = (sizes[:2] / (sizes[2:] + 1e-9)).log1p()
        features = torch.cat([torch.stack([around, nearby, wider, crossed]), closeness, _contrasts(around)])
        return Term(far, (lobes * _by_cell(self.surroundings, features).exp()).sum(0))


def _contrasts(density: Tensor) -> Tensor:
    """Each cell's 3 x 3 x 3 neighbours along the first axis, less the cell itself; the middle one keeps its value."""
    padded = functional.pad(density[None], (1,) * 6, mode="replicate")[0]
    windows = padded.unfold(0, len(density), 1).unfold(1, density.shape[1], 1).unfold(2, density.shape[2], 1)
    contrasts = (windows - density).flatten(0, 2)
    contrasts[13] = density
    return contrasts


def _by_cell(function: nn.Module, features: Tensor) -> Tensor:
    return function(features.flatten(1).T).T.unflatten(1, features.shape[1:])


def _pooled(values: Tensor) -> Tensor:
    *leading, planes, rows, slices = values.shape
    lines = values.view(-1, POOL, rows * slices).sum(1).view(-1, POOL, slices).sum(1)
    return (lines.view(-1, POOL) @ lines.new_full((POOL,), POOL**-3)).view(*leading, planes // POOL, rows // POOL, -1)
