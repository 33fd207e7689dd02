"""The dose of scattered photons, on the far lattice."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from beam3r.geometry.grid import Grid
from beam3r.kernels.sweep import GROUPS
from beam3r.kernels.transfer import upload
from beam3r.physics.coarse import pooled, spread
from beam3r.physics.fitted import by_spectrum
from beam3r.physics.spectrum import DEPTH_UNIT_MM
from beam3r.physics.view import Medium, gaussian, perceptron

POOL = 4  # nodes of the near lattice along each side of a source cell
KERMA_PER_RELEASED = 3.5  # a source starts as one electron group, and the lobes are shares of the whole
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


class Scatter(nn.Module):
    """Gaussian lobes around every interaction, weighted by the tissue around their start and around their end."""

    from_lung: Tensor

    def __init__(self, terms: int, linear: bool) -> None:
        """Unless it is `linear`, the weights also see how close a cell is to the field."""
        super().__init__()
        rows = [
            [math.log(share), *[math.log(width)] * 3, forward / width, sideways / width]
            for share, width, forward, sideways, _ in LOBES
        ]
        per_hardness = torch.tensor([[-0.7, 0, 0, 0, 0.3, 0]] * len(LOBES))  # harder photons scatter less, and ahead
        self.lobes = by_spectrum(torch.tensor(rows), terms, per_hardness)
        # Scatter follows the diverging rays, so a lobe that lies ahead lies further from the beam's axis too.
        self.fanning = by_spectrum(torch.tensor([lobe[2] / 1000 for lobe in LOBES]), terms)
        self.feeds = by_spectrum(torch.eye(GROUPS)[[0] * len(LOBES)], terms)  # from each electron group
        self.linear, self.origins = linear, perceptron(27, HIDDEN, len(LOBES), layers=1)
        self.surroundings = perceptron((4 if linear else 6) + 27, HIDDEN, len(LOBES), layers=1)
        self.register_buffer("from_lung", torch.tensor([float(lobe[-1]) for lobe in LOBES]), persistent=False)

    def forward(self, released: Tensor, near: Medium, far: Medium, grid: Grid, terms: Tensor, mirrored: bool) -> Tensor:
        """Dose on the far lattice, from the energy that is released on the near one. `grid` has their slices."""
        device, step_mm, slice_mm = released.device, far.lattice.depth_mm.step, grid.spacing_xyz_mm[2]
        cell_density, around = pooled(near.density, POOL), far.density
        origins = (
            _by_cell(self.origins, _contrasts(cell_density)) - 3 * self.from_lung[:, None, None, None] * cell_density
        )
        feeds = KERMA_PER_RELEASED * (terms @ self.feeds).view(-1, GROUPS)
        sources, fanning = torch.tensordot(feeds, pooled(released, POOL), 1) * origins.exp(), terms @ self.fanning
        log_share, *log_widths, forward, sideways = (terms @ self.lobes).view(len(LOBES), -1).T[:, :, None, None]
        to_far, blurs = [], []
        neighbourhoods = upload(NEIGHBOURHOODS_MM, device)[:, None, None]
        for source, target, unit_mm, log_width, shift, axis_node in zip(
            near.lattice.axes,
            far.lattice.axes,
            (1, 1, slice_mm),
            log_widths,
            (forward, 0 if mirrored else sideways, 0),
            (None, 0.0, near.lattice.anchor_slice(grid)),
            strict=True,
        ):
            cells, nodes_mm, width_mm = source.pooled(POOL), unit_mm * target.nodes(device), log_width.exp()
            offset_mm = nodes_mm[:, None] - unit_mm * cells.nodes(device) - shift * width_mm
            if axis_node is not None:
                offset_mm = offset_mm - fanning[:, None, None] * (unit_mm * (cells.nodes(device) - axis_node))
            to_far.append(gaussian(offset_mm, width_mm**2) * cells.step * unit_mm)
            blurs.append(gaussian(nodes_mm[:, None] - nodes_mm, neighbourhoods**2) * step_mm)
        lobes = spread(sources, to_far[0] * log_share.exp(), *to_far[1:])

        nearby, wider = spread(around.expand(2, -1, -1, -1), *blurs)
        features = [torch.stack([around, nearby, wider, nearby.cumsum(0) * (step_mm / DEPTH_UNIT_MM)])]
        if not self.linear:
            sizes = lobes[1:5].abs()  # two narrow lobes, then two wide ones
            features.append((sizes[:2] / (sizes[2:] + 1e-9)).log1p())
        return (lobes * _by_cell(self.surroundings, torch.cat([*features, _contrasts(around)])).exp()).sum(0)


def _contrasts(density: Tensor) -> Tensor:
    """Each cell's 3 x 3 x 3 neighbours along the first axis, less the cell itself; the middle one keeps its value."""
    padded = functional.pad(density[None], (1,) * 6, mode="replicate")[0]
    windows = padded.unfold(0, len(density), 1).unfold(1, density.shape[1], 1).unfold(2, density.shape[2], 1)
    contrasts = (windows - density).flatten(0, 2)
    contrasts[13] = density
    return contrasts


def _by_cell(function: nn.Module, features: Tensor) -> Tensor:
    return function(features.flatten(1).T).T.unflatten(1, features.shape[1:])
