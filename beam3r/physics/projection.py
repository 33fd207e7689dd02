"""Fluence in vacuum on a beam's lattice: the raster, magnified to each plane and weakened by the inverse square."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from beam3r.geometry.lattice import Axis
from beam3r.kernels.transfer import upload
from beam3r.physics.view import sharpened
from beam3r.plan.fluence import Fluence

BAND_NODES = 14  # around an edge; beyond them its penumbra and its filter are flat
TIP_TAPS, FINE_TIP_WIDTH_MM = 14, 0.45


def project(
    fluence: Fluence, scale: Tensor, height: Axis, z_mm: Tensor, edge_shape: Sequence[Tensor], tip_filter: Tensor
) -> tuple[Tensor, Tensor]:
    """`fluence` runs along height and z, and `scale` is each plane's distance from the source over the SAD.

    The raster is a sum of steps along height, in bands along z. A step's penumbra is sharper than the lattice, so
    what the nodes miss of it comes second, on subdivided heights.
    """
    device, (tip_width_mm, side_width_mm, sharpening) = scale.device, edge_shape
    steps = upload(functional.pad(fluence.values, (0, 0, 1, 1)).diff(dim=0), device)
    tips_mm, sides_mm = ((scale[:, None] * upload(edges, device))[..., None] for edges in (fluence.u_mm, fluence.v_mm))

    # Planes lie on slices, so along z a node takes its voxel's exact share, with slightly rounded corners.
    half_mm = (z_mm[1] - z_mm[0]) / 2
    upper, lower = (torch.hypot(z_mm - sides_mm + end_mm, side_width_mm) for end_mm in (half_mm, -half_mm))
    along = steps @ ((lower - upper).diff(dim=1) / (8 * half_mm * scale[:, None, None] ** 2))

    first = ((tips_mm.detach() - height.start) / height.step).floor() - (BAND_NODES // 2 - 1)
    fine_nodes = 2 * first + torch.arange(2 * BAND_NODES, device=device)
    offset_mm = height.start + height.step / 2 * fine_nodes - tips_mm
    coarse = torch.erf(offset_mm[..., ::2] / (2**0.5 * tip_width_mm))
    fine = torch.erf(offset_mm / (2**0.5 * FINE_TIP_WIDTH_MM))
    # A soft edge sharpened twice is as steep as a hard one, but aliases less.
    rises = sharpened(sharpened(coarse, sharpening, axis=2), sharpening, axis=2).diff(dim=2)
    across = _placed(rises, fine_nodes[..., 2::2] / 2, height.count).cumsum(2)
    missed = _placed(_filtered(coarse, fine, tip_filter), fine_nodes, 2 * height.count)
    return across.mT @ along, missed.mT @ along


def _placed(band: Tensor, nodes: Tensor, count: int) -> Tensor:
    return band.new_zeros(*band.shape[:2], count).scatter_add_(2, nodes.clamp(0, count - 1).long(), band)


def _filtered(coarse: Tensor, fine: Tensor, tip_filter: Tensor) -> Tensor:
    """A fitted filter of the rises in both samplings of an edge: it takes out the one, and puts in the other."""
    nodes = torch.arange(fine.shape[-1], device=fine.device)
    taps = functional.pad(tip_filter.view(2, -1), (1, 1))
    by_fine, by_coarse = taps[:, (nodes - nodes[:, None] + TIP_TAPS // 2).clamp(0, TIP_TAPS + 1)]
    return fine.diff(dim=2) @ by_fine[:-1] + coarse.diff(dim=2) @ by_coarse[:-2:2]
