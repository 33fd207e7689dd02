"""The analytic dose of a photon control point."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid
from beam3r.geometry.lattice import Axis, BeamFrame, Lattice
from beam3r.kernels.fan import fan_depth
from beam3r.kernels.release import release
from beam3r.kernels.sweep import GROUPS
from beam3r.kernels.transfer import upload
from beam3r.machine import Linac
from beam3r.physics.air import photon_transmission
from beam3r.physics.electrons import ElectronTransport
from beam3r.physics.scatter import POOL, Scatter, coarsened
from beam3r.physics.tissue import AIR_HU, tissues
from beam3r.physics.view import EVERY_HU, Anatomy, BeamView, Physics, Term, sharpened, slope
from beam3r.plan.beams import ControlPoint

GY_PER_PHOTON_PER_CM2 = 6e-12  # about the collision kerma of a 6 MV spectrum in water; fitted gains refine it
MARGIN_MM = 18.0  # around the field, for the electrons that leave it
TAPER_MM = 9.0
SKIN_MM = 5.0
FURTHEST_MM = 900.0  # from the isocentre, along the beam
FLUENCE_PER_SPOT_DOSE = 8.0  # makes it about one at the isocentre in vacuum
NODE_MULTIPLE, LEAST_NODES = 2 * POOL, 16
TIP_TAPS, FINE_TIP_WIDTH_MM = 14, 0.45
ATTENUATION = 0.95  # of kerma, per 200 mm of water
EDGES = {  # before fitting
    "tip width, mm": 0.85,
    "side width, mm": 0.1,
    "sharpening along height": 0.16,
    "sharpening along depth": 0.1,
    # Electrons fly on along the diverging rays, but the streams run parallel. Taking the field a little further
    # downstream makes up for that.
    "lead, cm": 0.3,
}


class PhotonPhysics(Physics):
    """Fluence through the MLC, attenuated along diverging rays; then electron transport, and scatter."""

    density_beyond: Tensor

    def __init__(self, node_spacing_mm: tuple[float, float]) -> None:
        super().__init__()
        self.node_spacing_mm = node_spacing_mm
        # For each electron group, and for energy left on the spot: the logarithm of its share, and its attenuation
        # and hardening per 200 mm of water.
        spectrum = [[-1.3, 1.1, 0.1], [-1.2, 0.85, 0.1], [-1.7, 0.7, 0.05], [-1.7, 1.4, 0.1]]
        self.spectrum = nn.Parameter(torch.tensor(spectrum).flatten())
        self.edges = nn.Parameter(torch.tensor(list(EDGES.values())))
        self.tip_filter = nn.Parameter(torch.zeros(2 * TIP_TAPS))
        self.electrons = ElectronTransport()
        self.scatter = Scatter()
        # Electrons that leave the image do not come back. To them it is surrounded by water, and to photons by vacuum.
        self.register_buffer("density_beyond", torch.tensor(1.0))

    def quantity_by_hu(self) -> np.ndarray:
        """Electron density relative to water."""
        return tissues().density_g_cm3(EVERY_HU) * self.medium_by_hu() * (EVERY_HU > AIR_HU)

    def medium_by_hu(self) -> np.ndarray:
        table = tissues()
        return table.electrons_relative[table.composition(table.density_g_cm3(EVERY_HU))]

    def anatomy(self, values_zyx: Tensor, grid: Grid) -> Anatomy:
        return replace(Anatomy.of(values_zyx, grid), coarse=coarsened(values_zyx, grid))

    def check(self, anatomy: Anatomy, point: ControlPoint, machine: Linac) -> None:
        self._lattice(anatomy, *_beams_eye_view(point, machine), machine.sad_mm)

    def forward(self, anatomy: Anatomy, point: ControlPoint, machine: Linac) -> BeamView | None:
        frame, openings_mm = _beams_eye_view(point, machine)
        lattice = self._lattice(anatomy, frame, openings_mm, machine.sad_mm)
        if lattice is None:
            return None
        device, (depth_step_mm, height_step_mm) = anatomy.device, self.node_spacing_mm
        density = anatomy.field.on(lattice).clamp_(min=0)
        scale = 1 + lattice.depth_mm.nodes(device) / point.sad_mm
        axis = -lattice.height_mm.start / height_step_mm, lattice.anchor_slice(anatomy.grid) - lattice.slices.start
        crossed = fan_depth(density, scale / scale[-1], axis).mul_(depth_step_mm / 200)

        height_mm, z_mm = lattice.height_mm.nodes(device), lattice.z_mm(anatomy.grid, device)
        aperture, tips = self._aperture(upload(openings_mm, device), scale, lattice.height_mm, z_mm, machine.sad_mm)
        released = release(crossed, aperture, density, self.spectrum.view(GROUPS + 1, -1))
        stopping = torch.addcmul(density, upload(anatomy.beyond_image(lattice), device)[..., None], self.density_beyond)
        far = self.scatter(anatomy, lattice, released[:GROUPS].detach(), stopping)
        fluence = FLUENCE_PER_SPOT_DOSE * released[GROUPS].detach()

        primary = sharpened(self.electrons(released, stopping), self.edges[3], axis=0)
        skin_mm = machine.sad_mm + lattice.depth_mm.start + SKIN_MM
        unit_gy = GY_PER_PHOTON_PER_CM2 * machine.photons_per_cm2 * photon_transmission(machine, skin_mm)
        window_gy = unit_gy * _taper(height_mm)[:, None] * _taper(z_mm)
        analytic = primary * window_gy
        background = 0.1 * fluence.amax((1, 2), keepdim=True) * window_gy
        unblurred = torch.addcmul(analytic.detach(), fluence, window_gy, value=-1)
        corrections = analytic, background, slope(analytic, axis=1), unblurred
        far_gy = Term(far.lattice, unit_gy * far.coefficients)
        # Only the electrons that stop at once keep an edge sharp, and their share grows with density.
        detail = (-ATTENUATION * crossed).exp_().mul_(density).mul_(window_gy), tips
        return BeamView(lattice, [stopping, primary, fluence], 0.0, analytic, corrections, far_gy, detail)

    def _lattice(self, anatomy: Anatomy, frame: BeamFrame, openings_mm: np.ndarray, sad_mm: float) -> Lattice | None:
        """The smallest box that holds the field and its margin wherever they meet the patient."""
        if len(openings_mm) == 0:
            return None
        left, right, lower, upper = openings_mm.T
        heights_mm = -right.max(), -left.min()
        span_mm = anatomy.depth_span_mm(frame, sad_mm, heights_mm, 1 / sad_mm, MARGIN_MM)
        if span_mm is None:
            return None
        if max(-span_mm[0], span_mm[1]) > FURTHEST_MM:
            raise InputError(f"iso_center: the image reaches over {FURTHEST_MM:g} mm from it along the beam")
        scales = 1 + np.array(span_mm) / sad_mm
        across_mm, along_mm = np.outer(heights_mm, scales), np.outer([lower.min(), upper.max()], scales)
        slice_mm, centre = anatomy.grid.spacing_xyz_mm[2], anatomy.grid.to_index(frame.anchor_mm)[2]
        # A ray that meets the image in the first plane must still be on the lattice in the last.
        ends = np.outer(np.array([0, anatomy.grid.shape_zyx[0]]) - centre, [1, scales[1] / scales[0]]) * slice_mm
        first = centre + max(along_mm.min() - MARGIN_MM, ends.min() - TAPER_MM) / slice_mm
        last = centre + min(along_mm.max() + MARGIN_MM, ends.max() + TAPER_MM) / slice_mm
        if first >= last:
            return None
        depth_step_mm, height_step_mm = self.node_spacing_mm
        # Rounding the counts up adds a few nodes, which is part of the margin.
        height_limits_mm = across_mm.min() - MARGIN_MM + 3, across_mm.max() + MARGIN_MM - 3
        return Lattice(
            frame,
            Axis.covering(span_mm[0] - SKIN_MM, span_mm[1] + SKIN_MM, depth_step_mm, NODE_MULTIPLE, LEAST_NODES),
            Axis.covering(*height_limits_mm, height_step_mm, NODE_MULTIPLE, LEAST_NODES),
            Axis.covering(first, last, 1, POOL, LEAST_NODES),
        )

    def _aperture(
        self, openings_mm: Tensor, scale: Tensor, height: Axis, z_mm: Tensor, sad_mm: float
    ) -> tuple[Tensor, Tensor]:
        """Fluence in vacuum, as a sum of one rectangle for each leaf pair. `scale` is distance over the SAD.

        The penumbra of a leaf tip is sharper than the lattice. What that misses comes second, on subdivided heights.
        """
        tip_width_mm, side_width_mm, sharpening, _, lead_cm = self.edges
        scale = scale + 10 * lead_cm / sad_mm
        left, right, lower, upper = (scale[:, None] * openings_mm.T.contiguous()[:, None])[..., None]

        def between_tips(nodes: Axis, width_mm: Tensor | float) -> Tensor:
            ends = (torch.erf((nodes.nodes(z_mm.device) + mm) / (2**0.5 * width_mm)) for mm in (right, left))
            return next(ends) - next(ends)

        coarse = between_tips(height, tip_width_mm)
        # A soft edge sharpened twice is as steep as a hard one, but aliases less.
        across = sharpened(sharpened(coarse, sharpening, axis=2), sharpening, axis=2)
        missed = self._filtered(coarse.detach(), between_tips(height.subdivided(), FINE_TIP_WIDTH_MM).detach())
        # Planes lie on slices, so along z a node takes its voxel's exact share, with slightly rounded corners.
        half_mm = (z_mm[1] - z_mm[0]) / 2

        def beyond(edge_mm: Tensor) -> Tensor:
            ends = (torch.hypot(z_mm - edge_mm + end_mm, side_width_mm) for end_mm in (half_mm, -half_mm))
            return (next(ends) - next(ends)) / (2 * half_mm)

        along = (beyond(lower) - beyond(upper)) / (4 * scale[:, None, None] ** 2)
        return across.mT @ along, missed.mT @ along.detach()

    def _filtered(self, coarse: Tensor, fine: Tensor) -> Tensor:
        """A fitted filter of the steps in both samplings of the edges: it takes out the one, and puts in the other."""
        count = fine.shape[-1]
        nodes = torch.arange(count, device=fine.device)
        taps = functional.pad(self.tip_filter.view(2, -1), (1, 1))
        by_fine, by_coarse = taps[:, (nodes - nodes[:, None] + TIP_TAPS // 2).clamp(0, TIP_TAPS + 1)]
        on_values = (
            -functional.pad(on_steps, (0, 0, 1, 1)).diff(dim=0) for on_steps in (by_fine[:-1], by_coarse[:-2:2])
        )
        return (fine @ next(on_values)).add_(coarse @ next(on_values))


def _beams_eye_view(point: ControlPoint, machine: Linac) -> tuple[BeamFrame, np.ndarray]:
    """A field along -z gives the mirror image of the dose that a mirrored aperture has in a field along +z."""
    frame = BeamFrame(point.isocenter_mm, point.direction_xy, -1 if machine.field_z_tesla < 0 else 1)
    openings_mm = machine.openings_mm(point)
    openings_mm[:, :2] = np.sort(frame.handedness * openings_mm[:, :2], axis=1)
    return frame, openings_mm


def _taper(nodes_mm: Tensor) -> Tensor:
    """Falls to zero at both ends, where the far field takes over."""
    return (torch.minimum(nodes_mm - nodes_mm[0], nodes_mm[-1] - nodes_mm) / TAPER_MM).clamp(max=1)
