"""The analytic dose of a photon field. docs/photon-model.md has its equations."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from beam3r.geometry.frames import collimator_turn
from beam3r.geometry.grid import Grid
from beam3r.geometry.lattice import BeamFrame, Lattice
from beam3r.kernels.fan import fan_depth
from beam3r.kernels.release import release
from beam3r.kernels.sweep import GROUPS
from beam3r.kernels.transfer import upload
from beam3r.machine import Linac
from beam3r.machine.collimator import collimated
from beam3r.physics import coarse
from beam3r.physics.air import photon_transmission
from beam3r.physics.coarse import FAR_BLOCK, MIDDLE_BLOCK
from beam3r.physics.electrons import HEIGHT, SLICE, STAGES, ElectronTransport
from beam3r.physics.field_box import CENTRED, SNAPPED, field_box
from beam3r.physics.fitted import by_spectrum
from beam3r.physics.projection import TIP_TAPS, project
from beam3r.physics.scatter import Scatter
from beam3r.physics.spectrum import DEPTH_UNIT_MM, TERMS, spectrum_of
from beam3r.physics.tissue import AIR_HU, tissues
from beam3r.physics.view import EVERY_HU, Anatomy, BeamView, Medium, Physics, Term, gaussian, sharpened, slope
from beam3r.plan.beams import ControlPoint
from beam3r.plan.fluence import Fluence

VOXEL_MM = 2.0
MIDDLE_REACH_MM = 56.0  # beyond the near lattice's own reach
HALO_MM = 4.0  # the width of the blurred fluence that the network may add
TAPER_MM = 9.0
FLUENCE_PER_SPOT_DOSE = 8.0  # makes it about one at the isocentre in vacuum
# A model for one spectrum has these in place of that spectrum's kerma and attenuation; its fitted shares refine them.
TYPICAL_KERMA_GY_CM2, TYPICAL_ATTENUATION = 6e-12, 0.95
# Before fitting, for each electron group and for the energy that is left on the spot: the logarithm of its share of
# the kerma, and how much more it is attenuated and hardened than the whole beam.
SHARES = (-1.3, 0.12, 0), (-1.1, -0.08, 0), (-1.5, -0.2, 0), (-1.8, 0.3, 0)
SHARES_PER_HARDNESS = (0, 0, 0), (0.2, 0, 0), (0.2, 0, 0), (-1, 0, 0)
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
    """Fluence is attenuated along diverging rays and releases energy, which electrons and scattered photons spread.

    A `linear` model hands electrons on from the near lattice to a middle and a far one, and shows the network only
    the anatomy. Otherwise they stay on the near lattice, whose dose tapers off, and the network sees that dose too.
    """

    density_beyond: Tensor

    def __init__(self, node_spacing_mm: tuple[float, float], linear: bool) -> None:
        super().__init__()
        self.node_spacing_mm, self.linear, self.margins = node_spacing_mm, linear, SNAPPED if linear else CENTRED
        terms, steps_mm = TERMS if linear else 1, [*node_spacing_mm, VOXEL_MM]
        self.spectrum = by_spectrum(torch.tensor(SHARES), terms, torch.tensor(SHARES_PER_HARDNESS))
        self.edges = by_spectrum(torch.tensor(list(EDGES.values())), terms)
        self.tip_filter = by_spectrum(torch.zeros(2 * TIP_TAPS), terms)
        if linear:
            self.electrons = ElectronTransport(STAGES[:4], steps_mm, terms, SNAPPED.height_mm)
            middle_steps_mm = [MIDDLE_BLOCK * step_mm for step_mm in steps_mm]
            self.middle_electrons = ElectronTransport(STAGES[:4], middle_steps_mm, terms, MIDDLE_REACH_MM)
            self.far_electrons = ElectronTransport(STAGES[3:], [FAR_BLOCK * VOXEL_MM] * 3, terms)
        else:
            self.electrons = ElectronTransport(STAGES, steps_mm, terms, keeps_all=False)
        self.scatter = Scatter(terms, linear)
        # Electrons that leave the image do not come back. To them it is surrounded by water, and to photons by vacuum.
        self.register_buffer("density_beyond", torch.tensor(1.0))

    def quantity_by_hu(self) -> np.ndarray:
        """Electron density relative to water."""
        return tissues().density_g_cm3(EVERY_HU) * self.medium_by_hu() * (EVERY_HU > AIR_HU)

    def medium_by_hu(self) -> np.ndarray:
        table = tissues()
        return table.electrons_relative[table.composition(table.density_g_cm3(EVERY_HU))]

    def anatomy(self, values_zyx: Tensor, grid: Grid) -> Anatomy:
        blocks = (MIDDLE_BLOCK, FAR_BLOCK) if self.linear else (FAR_BLOCK,)
        averages = {block: coarse.coarsened(values_zyx, grid, block) for block in blocks}
        return replace(Anatomy.of(values_zyx, grid), coarse=averages)

    def check(self, anatomy: Anatomy, point: ControlPoint, machine: Linac) -> None:
        self._lattice(anatomy, point, machine, _through_leaves(point, machine))

    def forward(
        self, anatomy: Anatomy, point: ControlPoint, machine: Linac, fluence: Fluence | None = None
    ) -> BeamView | None:
        """A given `fluence`, along leaf travel and leaf stacking, takes the place of the point's leaves."""
        fluence = fluence or _through_leaves(point, machine)
        if (lattice := self._lattice(anatomy, point, machine, fluence)) is None:
            return None
        device, spectrum, mirrored = anatomy.device, spectrum_of(machine), machine.field_z_tesla == 0
        terms = spectrum.terms[: len(self.spectrum)]
        on_device = upload(terms, device)
        *edge_shape, depth_sharpening, lead_cm = on_device @ self.edges
        density = anatomy.field.on(lattice).clamp_(min=0)

        scale = 1 + lattice.depth_mm.nodes(device) / machine.sad_mm
        height_mm, z_mm = lattice.height_mm.nodes(device), lattice.z_mm(anatomy.grid, device)
        in_vacuum, tips = project(
            fluence.turned(_to_lattice(point, lattice.frame)),
            scale + 10 * lead_cm / machine.sad_mm,
            lattice.height_mm,
            z_mm,
            edge_shape,
            on_device @ self.tip_filter,
        )
        radiological_depth = _radiological_depth(density, lattice, anatomy.grid, scale)
        shares = (on_device @ self.spectrum).view(GROUPS + 1, -1)
        kerma_gy_cm2, attenuation = TYPICAL_KERMA_GY_CM2, TYPICAL_ATTENUATION
        if self.linear:
            kerma_gy_cm2, attenuation = spectrum.kerma_gy_cm2, spectrum.attenuation - spectrum.hardening / 4
            shares = shares + upload([0, spectrum.attenuation, spectrum.hardening], device)
            # An oblique ray is longer between two planes, so it meets more matter and releases more.
            tangent2 = (height_mm[:, None] ** 2 + z_mm**2) * (machine.sad_mm * scale.detach()[:, None, None]) ** -2
            secant = tangent2.add_(1).sqrt_()
            radiological_depth, in_vacuum = radiological_depth.mul_(secant), in_vacuum * secant
        skin_mm = machine.sad_mm + lattice.depth_mm.start + self.margins.skin_mm
        unit_gy = kerma_gy_cm2 * machine.photons_per_cm2 * photon_transmission(machine, skin_mm)

        state = release(radiological_depth, in_vacuum, density, shares)
        near = self._for_electrons(anatomy, lattice, density)
        far_lattice = coarse.far_lattice(anatomy, lattice)
        far = Medium(far_lattice, coarse.density_on(anatomy, far_lattice))
        scattered = self.scatter(state[:GROUPS], near, far, anatomy.grid, on_device, mirrored)
        spot_dose = None if self.linear else FLUENCE_PER_SPOT_DOSE * state[GROUPS]
        state = self.electrons(state, near.density, terms, mirrored)
        primary = sharpened(state[GROUPS], depth_sharpening, axis=0)

        window_gy = unit_gy if self.linear else unit_gy * _taper(height_mm)[:, None] * _taper(z_mm)
        analytic, transmitted_gy = primary * window_gy, (-attenuation * radiological_depth).exp_().mul_(window_gy)
        # Only the electrons that stop at once keep an edge sharp, and their share grows with density.
        view = BeamView(lattice, [], analytic=analytic, detail=(transmitted_gy * density, tips))
        if spot_dose is None:
            middle, far_electrons = self._beyond_near(anatomy, state[:GROUPS], lattice, far, terms, mirrored)
            wider = [middle, Term(far_lattice, scattered + far_electrons)]
            view = _gating_anatomy(view, near.density, in_vacuum * transmitted_gy, terms, (height_mm, z_mm))
        else:
            wider = [Term(far_lattice, scattered)]
            view = _seeing_dose(view, near.density, primary, spot_dose, window_gy)
        return replace(view, coarse=tuple(Term(term.lattice, unit_gy * term.coefficients) for term in wider))

    def _lattice(self, anatomy: Anatomy, point: ControlPoint, machine: Linac, fluence: Fluence) -> Lattice | None:
        # A field along -z gives the mirror image of the dose that a mirrored fluence has in a field along +z.
        frame = BeamFrame(point.isocenter_mm, point.direction_xy, -1 if machine.field_z_tesla < 0 else 1)
        if (bounds_mm := fluence.bounds_mm(_to_lattice(point, frame))) is None:
            return None
        return field_box(anatomy, frame, bounds_mm, machine.sad_mm, self.node_spacing_mm, self.margins)

    def _for_electrons(self, anatomy: Anatomy, lattice: Lattice, density: Tensor) -> Medium:
        beyond = upload(anatomy.beyond_image(lattice), anatomy.device)[..., None]
        return Medium(lattice, torch.addcmul(density, beyond, self.density_beyond))

    def _beyond_near(
        self, anatomy: Anatomy, in_flight: Tensor, near: Lattice, far: Medium, terms: tuple[float, ...], mirrored: bool
    ) -> tuple[Term, Tensor]:
        """The dose of the electrons that the near lattice has not absorbed: on the middle one, and on the far one."""
        lattice, padding = coarse.middle_lattice(anatomy, near, MIDDLE_REACH_MM - SNAPPED.height_mm)
        middle = self._for_electrons(anatomy, lattice, coarse.density_on(anatomy, lattice))
        state = functional.pad(coarse.pooled(in_flight, MIDDLE_BLOCK), [*padding, 0, 1])
        state = self.middle_electrons(state, middle.density, terms, mirrored)
        rest = functional.pad(coarse.handed_over(state[:GROUPS], lattice, far.lattice), [0] * 7 + [1])
        return Term(lattice, state[GROUPS]), self.far_electrons(rest, far.density, terms, mirrored)[GROUPS]


def _through_leaves(point: ControlPoint, machine: Linac) -> Fluence:
    return collimated(machine, *torch.from_numpy(np.array([point.left_mm, point.right_mm], np.float32)))


def _to_lattice(point: ControlPoint, frame: BeamFrame) -> np.ndarray:
    """Rows: leaf travel and leaf stacking, along height and z."""
    return collimator_turn(point.collimator_deg) * [-frame.handedness, 1]


def _radiological_depth(density: Tensor, lattice: Lattice, grid: Grid, scale: Tensor) -> Tensor:
    """Along the rays from the source, but counting only their steps in depth."""
    axis = -lattice.height_mm.start / lattice.height_mm.step, lattice.anchor_slice(grid) - lattice.slices.start
    return fan_depth(density, scale / scale[-1], axis).mul_(lattice.depth_mm.step / DEPTH_UNIT_MM)


def _gating_anatomy(
    view: BeamView, density: Tensor, kerma_gy: Tensor, terms: tuple[float, ...], nodes_mm: tuple[Tensor, Tensor]
) -> BeamView:
    """Gains from anatomy alone multiply shapes that are linear in fluence, and that end within the lattice."""
    dose_gy = view.analytic
    assert dose_gy is not None
    across, along = (gaussian(mm[:, None] - mm, HALO_MM**2) * (mm[1] - mm[0]) for mm in nodes_mm)
    corrections = dose_gy, across @ kerma_gy @ along, slope(dose_gy, HEIGHT), slope(dose_gy, SLICE)
    # The hardness is never zero, so it also tells the lattice's padding from vacuum.
    inputs = [density, torch.full_like(density, 1 + terms[1] / 2)]
    return replace(view, inputs=inputs, corrections=corrections, slopes={HEIGHT: 2, SLICE: 3})


def _seeing_dose(
    view: BeamView, density: Tensor, primary: Tensor, fluence: Tensor, window_gy: Tensor | float
) -> BeamView:
    dose_gy = view.analytic
    assert dose_gy is not None
    background = 0.1 * fluence.amax((1, 2), keepdim=True) * window_gy
    corrections = dose_gy, background, slope(dose_gy, HEIGHT), dose_gy - fluence * window_gy
    return replace(view, inputs=[density, primary, fluence], corrections=corrections, slopes={HEIGHT: 2})


def _taper(nodes_mm: Tensor) -> Tensor:
    """Falls to zero at both ends, where the far field takes over."""
    return (torch.minimum(nodes_mm - nodes_mm[0], nodes_mm[-1] - nodes_mm) / TAPER_MM).clamp(max=1)
