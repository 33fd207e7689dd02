"""The network inputs of the published BEAM3R model (arXiv:2609.04747), with the conventions its weights expect."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from beam3r.geometry.grid import Grid
from beam3r.geometry.lattice import Axis, BeamFrame, Lattice
from beam3r.kernels.paths import interpolate
from beam3r.kernels.transfer import download, upload
from beam3r.machine import Machine, Nozzle
from beam3r.physics.bragg import SPREAD_SIGMAS
from beam3r.physics.tissue import AIR_HU, stopping_number, tissues
from beam3r.physics.view import EVERY_HU, Anatomy, BeamView, Physics
from beam3r.plan.beams import Beam, Beamlet, ControlPoint

PICTURE_MM = 1000.0  # from the source to the aperture or spot, whatever a proton ray's own length
CT_SPAN_HU = 4095
WET_UNIT_MM = 300.0
MASK_PIXELS = 400  # of 1 mm
# The authors' seven materials: upper density in g/cm3, electrons per gram over water's, and excitation energy in eV.
MATERIALS = np.array(
    [
        (0.05046545, 0.900391, 85.7025),
        (0.92688567, 0.991630, 69.6992),
        (0.99263267, 1.001192, 63.0143),
        (1.02385869, 1.0, 68.9804),
        (1.126553, 0.990761, 69.4489),
        (1.575, 0.974443, 72.8578),
        (np.inf, 0.947719, 88.4808),
    ]
)
WATER = 3
FAINTEST_RAY = 1e-4  # of the spot's peak
RANGE_MARGIN, PAST_RANGE_MM = 1.06, 8.0  # for straggling and scattered paths; and for the layers that look ahead
PLANE_MULTIPLE = 32  # keeps the shapes that cuDNN must plan for few


def stopping_factors(energy_mev: float) -> np.ndarray:
    """Each material's mass stopping power over water's, at the beamlet's initial energy."""
    _, electrons, excitation_ev = MATERIALS.T
    bethe = stopping_number(energy_mev, excitation_ev)
    return electrons * bethe / bethe[WATER]


class PublishedPhysics(Physics):
    """A fixed cuboid of CT and projected fluence; for protons also WET and remaining range. No analytic dose."""

    crops_image = False

    def __init__(self, node_spacing_mm: tuple[float, float], nodes: tuple[int, int, int]) -> None:
        super().__init__()
        self.node_spacing_mm, self.nodes = node_spacing_mm, nodes

    def quantity_by_hu(self) -> np.ndarray:
        return EVERY_HU - AIR_HU

    def anatomy(self, values_zyx: Tensor, grid: Grid) -> Anatomy:
        return Anatomy.of(values_zyx, grid, vacuum_voxels=0)

    def forward(self, anatomy: Anatomy, beam: Beam, machine: Machine) -> BeamView | None:
        anchor_mm = beam.isocenter_mm if isinstance(beam, ControlPoint) else beam.target_mm
        (planes, rows, slices), (depth_step_mm, height_step_mm) = self.nodes, self.node_spacing_mm
        # An anchor on a slice is a tie, which goes to the even slice and must not be left to rounding error.
        middle_slice = round(round(anatomy.grid.to_index(anchor_mm)[2], 6) + 0.5)
        lattice = Lattice(
            BeamFrame(anchor_mm, beam.direction_xy),
            Axis(-planes / 2 * depth_step_mm, depth_step_mm, planes),
            Axis((1 - rows) / 2 * height_step_mm, height_step_mm, rows),
            Axis(middle_slice - slices // 2, 1, slices),
        )
        above_air_hu = anatomy.field.on(lattice).clamp_(0, CT_SPAN_HU)
        inputs = [above_air_hu / CT_SPAN_HU]
        if isinstance(beam, ControlPoint):
            mask = self._mask(beam, anatomy.device)
            if not mask.any():
                return None
            return BeamView(lattice, [*inputs, _projected(mask, (1.0, 2.0), beam.sad_mm, lattice, anatomy.grid)])

        assert isinstance(machine, Nozzle)
        steps_mm = height_step_mm, anatomy.grid.spacing_xyz_mm[2]
        y_mm, z_mm = (
            Axis((1 - count) / 2 * step_mm, step_mm, count).nodes(anatomy.device)
            for count, step_mm in zip((rows, slices), steps_mm, strict=True)
        )
        spot = torch.exp(-(y_mm[:, None] ** 2 + z_mm**2) / (2 * machine.spot_mm(beam) ** 2))
        wet_mm = depth_step_mm * _stopping(above_air_hu, beam).cumsum(0)
        remaining_mm = _range_mm(beam.energy_mev) - wet_mm
        inputs += [
            _projected(spot, steps_mm, math.dist(beam.source_mm, anchor_mm), lattice, anatomy.grid),
            (wet_mm / WET_UNIT_MM).clamp(0, 2),
            (remaining_mm / WET_UNIT_MM).clamp(-2, 1),
        ]
        return BeamView(lattice, inputs, beam.energy_mev)

    def views(self, anatomy: Anatomy, beams: Sequence[Beam], machine: Machine) -> list[BeamView | None]:
        """Proton cuboids end a little past the range. The network is causal, so the planes before that are the same."""
        views = super().views(anatomy, beams, machine)
        return [self._shortened(view, machine) if view and isinstance(machine, Nozzle) else view for view in views]

    def _shortened(self, view: BeamView, machine: Nozzle) -> BeamView:
        _, fluence, wet, _ = view.inputs
        (least_wet,) = download([wet.where(fluence > FAINTEST_RAY, math.inf).amin((1, 2))])
        reach_mm = RANGE_MARGIN * _range_mm(view.energy_mev + SPREAD_SIGMAS * machine.spread_mev(view.energy_mev))
        depth, reached = view.lattice.depth_mm, np.flatnonzero(least_wet * WET_UNIT_MM < reach_mm)
        planes = PLANE_MULTIPLE * math.ceil((reached.max(initial=0) + 1 + PAST_RANGE_MM / depth.step) / PLANE_MULTIPLE)
        lattice = replace(view.lattice, depth_mm=replace(depth, count=min(planes, depth.count)))
        return replace(view, lattice=lattice, inputs=[channel[:planes] for channel in view.inputs])

    def _mask(self, point: ControlPoint, device: torch.device) -> Tensor:
        """The aperture by (height, z), rasterised at 1 mm and resized to 2 mm along z with its ends aligned."""
        travel_mm = (MASK_PIXELS // 2 - 1 - torch.arange(MASK_PIXELS, device=device))[:, None]
        left, right = upload([point.left_mm, point.right_mm], device).round()
        pixels = ((travel_mm >= left) & (travel_mm < right)).repeat_interleave(MASK_PIXELS // len(left), dim=1)
        return functional.interpolate(pixels[None].float(), MASK_PIXELS // 2, mode="linear", align_corners=True)[0]


def _range_mm(energy_mev: float) -> float:
    return 0.022 * energy_mev**1.77


def _stopping(above_air_hu: Tensor, beamlet: Beamlet) -> Tensor:
    density = interpolate(upload(tissues().density_g_cm3(EVERY_HU), above_air_hu.device), above_air_hu)
    material = torch.bucketize(density, upload(MATERIALS[:-1, 0], density.device))
    return density * upload(stopping_factors(beamlet.energy_mev), density.device)[material]


def _projected(plane: Tensor, pixel_mm: tuple[float, float], source_mm: float, lattice: Lattice, grid: Grid) -> Tensor:
    """A centred picture, read bilinearly along the rays to the nodes from a source `source_mm` before the anchor."""
    distance_mm = source_mm + lattice.depth_mm.nodes(plane.device)
    ahead = distance_mm > 0
    shrink = PICTURE_MM / distance_mm.where(ahead, 1)
    weights = []
    offsets_mm = lattice.height_mm.nodes(plane.device), lattice.z_mm(grid, plane.device)
    for offset_mm, step_mm, count in zip(offsets_mm, pixel_mm, plane.shape, strict=True):
        position = (shrink[:, None] * offset_mm / step_mm + (count - 1) / 2)[..., None]
        hat = (1 - (position - torch.arange(count, device=plane.device)).abs()).clamp_(min=0)
        weights.append(hat * ((position >= 0) & (position < count - 1) & ahead[:, None, None]))
    return weights[0] @ (plane @ weights[1].mT)
