"""The analytic dose of a proton beamlet."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from beam3r.geometry.lattice import Axis, BeamFrame, Lattice
from beam3r.kernels.paths import interpolate, path_dose
from beam3r.physics.bragg import STEP_MM, BraggCurve, BraggModel, scaled_energy
from beam3r.physics.scattering import displacement_variance, path_shifts
from beam3r.physics.tissue import AIR_HU, WATER_EXCITATION_EV, stopping_number, tissues
from beam3r.physics.view import EVERY_HU, Anatomy, BeamView, Physics, Term, gaussian, perceptron, sharpened, slope
from beam3r.plan.beam_model import ProtonBeamModel
from beam3r.plan.beams import Beamlet

GY_PER_MEV_PER_MM3 = 1.602176634e-7  # of water
REFERENCE_MEV = 80.0  # the patient holds stopping powers at this energy
PATHS = 128
FAINTEST_RAY = 2e-3  # of the spot's peak fluence
CORE_SIGMAS, WIDEST_CORE_MM = 3.3, 54.0
SKIN_MM, PAST_RANGE_MM = 4.0, 8.0
HALO_REACH_MM, HALO_STEP_MM, HALO_SLICE_STEP = 76.0, 4.0, 2
HALOS = ((0.03, 5.0), (0.02, 13.0), (0.01, 30.0))  # before fitting: share of the core's dose, and added width in mm
MEMORIES_MM = (15.0, 60.0)
TISSUE_KNOTS = np.linspace(0, 2.8, 141)  # stopping powers at which tissue properties are tabulated


def _stopping_by_hu() -> np.ndarray:
    table = tissues()
    density = table.density_g_cm3(EVERY_HU)
    return density * table.mass_stopping_ratio(REFERENCE_MEV)[table.composition(density)]


@cache
def _tissue_properties() -> np.ndarray:
    """By stopping power, per unit of it: its change with the inverse stopping number, and the scattering power."""
    table, stopping = tissues(), _stopping_by_hu()
    density = table.density_g_cm3(EVERY_HU)
    composition = table.composition(density)
    drift = table.electrons_relative * np.log(WATER_EXCITATION_EV / table.mean_excitation_ev)

    def scattering(fractions: dict[int, float]) -> float:  # Z squared over A, with A = 2Z beyond hydrogen
        return sum(share * (z / 2 if z > 1 else 1) * (1 - 0.067 * math.log(z)) for z, share in fractions.items())

    per_gram = np.array([scattering(parts) for parts in table.mass_fractions]) / scattering({1: 0.112, 8: 0.888})
    order = np.argsort(stopping)
    columns = [(values[composition] * density / stopping)[order] for values in (drift, per_gram)]
    return np.array([np.interp(TISSUE_KNOTS, stopping[order], column) for column in columns])


@dataclass(frozen=True, eq=False)
class _Rays:
    """Straight rays through a lattice's nodes."""

    stopping: Tensor  # relative to water
    profiles: tuple[Tensor, Tensor]  # of the entering fluence along height and z, with peak 1
    wet_mm: Tensor
    residual_mm: Tensor
    scattering_rad2_per_mm: Tensor
    weights: Tensor  # sum to 1 in each plane, and favour the rays that go on furthest

    def mean(self, values: Tensor) -> Tensor:
        return (values.flatten(1)[:, None] @ self.weights.flatten(1)[:, :, None]).flatten()


def _nearest(table: Tensor, position: Tensor) -> Tensor:
    return table.index_select(0, (position + 0.5).clamp_(0, len(table) - 1).int().flatten()).view(position.shape)


class ProtonPhysics(Physics):
    """A Gaussian core whose depth dose is averaged over scattered paths, and a nuclear halo around it.

    Protons reach one point by different paths, and so with different range left. In lung that mixing shapes the
    peak. The paths give only the mixing; fluence stays analytic, so uniform tissue has no sampling noise.
    """

    tissue_properties: Tensor

    def __init__(self, beam_model: ProtonBeamModel, node_spacing_mm: tuple[float, float]) -> None:
        super().__init__()
        self.beam_model, self.node_spacing_mm = beam_model, node_spacing_mm
        self.bragg = BraggModel()
        self.stopping_gain = nn.Parameter(torch.zeros(15))  # in per cent, evenly over the tabulated stopping powers
        self.sharpening = nn.Parameter(torch.tensor(0.17))
        self.lateral = perceptron(8 + 2 * len(MEMORIES_MM), 48, 3 + 2 * len(HALOS))
        self.register_buffer("tissue_properties", torch.tensor(_tissue_properties()).float(), persistent=False)

    def quantity_by_hu(self) -> np.ndarray:
        """Stopping power relative to water."""
        return _stopping_by_hu() * (EVERY_HU > AIR_HU)

    def medium_by_hu(self) -> np.ndarray:
        return _stopping_by_hu() / tissues().density_g_cm3(EVERY_HU)

    def forward(self, anatomy: Anatomy, beamlet: Beamlet) -> BeamView | None:
        spot_mm = self.beam_model.spot_mm(beamlet)
        curve = self.bragg(beamlet.energy_mev, self.beam_model.spread_mev(beamlet.energy_mev))
        lattice = self._lattice(anatomy, beamlet, curve)
        if lattice is None:
            return None
        device, depth_step_mm, slice_mm = anatomy.device, lattice.depth_mm.step, anatomy.grid.spacing_xyz_mm[2]
        halves = anatomy.field.on(replace(lattice, depth_mm=lattice.depth_mm.halved()))  # WET must miss no voxel
        rays = self._rays(anatomy, lattice, (halves[::2] + halves[1::2]) / 2, spot_mm, curve)
        power = rays.mean(rays.scattering_rad2_per_mm)
        spread_mm2 = displacement_variance(power, depth_step_mm)
        shifts = path_shifts(power, (depth_step_mm, lattice.height_mm.step, slice_mm), PATHS)
        depth_dose = self._mixed_depth_dose(rays, shifts, curve, depth_step_mm)

        entering = rays.profiles[0][:, None] * rays.profiles[1]
        plane_dose = depth_dose.flatten(1) @ (entering.flatten() / entering.sum())
        shape = self.lateral(self._plane_features(rays, beamlet, curve, spread_mm2, plane_dose, depth_step_mm))
        gain, log_spread, offset_mm2 = shape[:, :3, None].unbind(1)
        core_mm2 = spot_mm**2 + spread_mm2[:, None] * torch.exp(0.5 * log_spread) + 2 * torch.tanh(offset_mm2)
        unit_gy = GY_PER_MEV_PER_MM3 * self.beam_model.protons_per_beamlet
        across = gaussian(lattice.height_mm.nodes(device), core_mm2 - 0.25) * unit_gy * torch.exp(0.2 * gain)
        fluence = (
            across[:, :, None] * gaussian(lattice.z_mm(anatomy.grid, device), core_mm2 + slice_mm**2 / 12)[:, None]
        )
        core = sharpened(depth_dose * fluence, self.sharpening, axis=0)

        peak_mev_per_mm = curve.dose_mev_per_mm.detach().max()
        level_gy = unit_gy * peak_mev_per_mm / (2 * math.pi * (spot_mm**2 + (0.023 * curve.range_mm) ** 2))
        envelope = fluence.detach() * (0.3 * peak_mev_per_mm)
        excess_mm2 = displacement_variance(rays.scattering_rad2_per_mm - power[:, None, None], depth_step_mm)
        inputs = [
            rays.stopping - 0.6,
            core * (3 / level_gy),
            (envelope * (3 / level_gy)).sqrt(),
            torch.tanh(rays.residual_mm / (8 * curve.width_mm)),
            depth_dose * (2 / peak_mev_per_mm),
            torch.tanh(excess_mm2 * (4 / core_mm2.detach()[..., None])),
        ]
        source = unit_gy * (plane_dose + 0.02 * peak_mev_per_mm)
        halo = self._halo(anatomy, lattice, source, spot_mm**2 + spread_mm2, shape[:, 3:])
        return BeamView(lattice, inputs, beamlet.energy_mev, core, (core, slope(core, axis=0), envelope), halo)

    def _lattice(self, anatomy: Anatomy, beamlet: Beamlet, curve: BraggCurve) -> Lattice | None:
        """Scout on a few rays for where the beam stops and how wide it grows, and cover just that."""
        frame, spot_mm = BeamFrame(beamlet.target_mm, beamlet.direction_xy), self.beam_model.spot_mm(beamlet)
        source_mm, slice_mm = math.dist(beamlet.source_mm, beamlet.target_mm), anatomy.grid.spacing_xyz_mm[2]
        centre, reach = anatomy.grid.to_index(beamlet.target_mm)[2], CORE_SIGMAS * spot_mm / slice_mm
        span_mm = anatomy.depth_span_mm(frame, source_mm, (0, 0), 0, CORE_SIGMAS * spot_mm)
        if span_mm is None or not -reach < centre < anatomy.grid.shape_zyx[0] - 1 + reach:
            return None
        depth_step_mm, height_step_mm = self.node_spacing_mm

        def covering(end_mm: float, half_mm: float, step_mm: float, multiple: int) -> Lattice:
            return Lattice(
                frame,
                Axis.covering(span_mm[0] - SKIN_MM, end_mm, depth_step_mm, 2 * multiple, 2 * multiple),
                Axis.covering(-half_mm, half_mm, step_mm, 2 * multiple),
                Axis.covering(centre - half_mm / slice_mm + 1, centre + half_mm / slice_mm - 1, 1, multiple),
            )

        scout = covering(span_mm[1] + SKIN_MM, 3 * spot_mm, spot_mm / 2, 1)
        rays = self._rays(anatomy, scout, anatomy.field.on(scout), spot_mm, curve)
        entering = (rays.profiles[0][:, None] * rays.profiles[1]).flatten()
        moving = (rays.wet_mm < curve.range_mm + 3 * curve.width_mm).flatten(1).float() @ entering / entering.sum()
        planes = max(int((moving > 0.002).sum()), 1)
        end_mm = min(scout.depth_mm.start + planes * depth_step_mm + PAST_RANGE_MM, scout.depth_mm.end)
        spread_mm2 = displacement_variance(rays.mean(rays.scattering_rad2_per_mm), depth_step_mm)
        bulk_mm2 = float((spread_mm2 * moving.sqrt()).max())
        return covering(
            end_mm, min(CORE_SIGMAS * math.sqrt(spot_mm**2 + bulk_mm2) - 2, WIDEST_CORE_MM), height_step_mm, 4
        )

    def _rays(self, anatomy: Anatomy, lattice: Lattice, stopping: Tensor, spot_mm: float, curve: BraggCurve) -> _Rays:
        offsets_mm = lattice.height_mm.nodes(anatomy.device), lattice.z_mm(anatomy.grid, anatomy.device)
        across, along = (torch.exp((-0.5 * (offset_mm / spot_mm) ** 2).clamp(min=-20)) for offset_mm in offsets_mm)
        wet_mm = (stopping.cumsum(0) - stopping / 2) * lattice.depth_mm.step + self.beam_model.upstream_wet_mm
        entry = wet_mm / STEP_MM
        residual_mm = _nearest(curve.residual_mm, entry)
        per_wet = _nearest(self.tissue_properties[1], stopping / TISSUE_KNOTS[1])
        scattering = _nearest(curve.scattering_rad2_per_mm, entry) * per_wet * stopping.clamp(min=0)
        weights = (residual_mm + 1e-3) * (across[:, None] * along)
        weights /= weights.sum((1, 2), keepdim=True)
        return _Rays(stopping, (across, along), wet_mm, residual_mm, scattering, weights)

    def _mixed_depth_dose(self, rays: _Rays, shifts: Tensor, curve: BraggCurve, step_mm: float) -> Tensor:
        """The mean energy loss per mm of the protons that reach each node."""
        # Stopping powers drift with energy, by an amount that each tissue's excitation energy sets.
        inverse = _nearest(curve.inverse_stopping_number, rays.mean(rays.wet_mm) / STEP_MM)
        change = inverse - 1 / stopping_number(REFERENCE_MEV, WATER_EXCITATION_EV)
        knots = torch.linspace(0, len(self.stopping_gain) - 1, len(TISSUE_KNOTS), device=inverse.device)
        factors = 1 + interpolate(self.stopping_gain, knots) / 100 + change[:, None] * self.tissue_properties[0]
        knot = (rays.stopping / TISSUE_KNOTS[1] + 0.5).clamp_(0, len(TISSUE_KNOTS) - 1).long()
        thickness = rays.stopping * (factors * (step_mm / STEP_MM)).gather(1, knot.flatten(1)).view(knot.shape)
        thickness[0] += self.beam_model.upstream_wet_mm / STEP_MM

        profiles, starts, moved = [], [], []
        for profile, shift in zip(rays.profiles, shifts.unbind(2), strict=True):
            lit, count = (profile > FAINTEST_RAY).nonzero(), len(profile)
            starts.append(int(lit[0]))
            profiles.append(profile[starts[-1] : int(lit[-1]) + 1])
            windows = nn.functional.pad(profile * (profile > FAINTEST_RAY), (count, count)).unfold(0, count, 1)
            moved.append(windows[(count - shift.T).clamp(0, 2 * count)])
        left = path_dose(thickness, torch.outer(*profiles), shifts + shifts.new_tensor(starts), curve.dose_mev_per_mm)
        return left / (moved[0].mT @ moved[1] + 1e-8)

    def _plane_features(
        self, rays: _Rays, beamlet: Beamlet, curve: BraggCurve, spread_mm2: Tensor, plane_dose: Tensor, step_mm: float
    ) -> Tensor:
        """What sets the lateral shape in each plane: the state of the beam, and how far back its halo was born."""
        wet_mm, stopping = rays.mean(rays.wet_mm), rays.mean(rays.stopping).clamp(min=0)
        features = [
            torch.full_like(wet_mm, scaled_energy(beamlet.energy_mev)),
            torch.full_like(wet_mm, self.beam_model.spot_mm(beamlet) / 2 - 3),
            (2 * wet_mm / curve.range_mm).clamp(max=3) - 1,
            torch.tanh((wet_mm - curve.range_mm) / (3 * curve.width_mm)),
            torch.tanh((wet_mm - curve.range_mm) / 30),
            spread_mm2.log1p() / 2 - 1,
            2 * (plane_dose / curve.dose_mev_per_mm.max()).detach() - 1,
            2 * stopping - 1,
        ]
        depth_mm = step_mm * torch.arange(len(wet_mm), device=wet_mm.device)
        behind_mm, crossed_mm = (depth_mm[:, None] - depth_mm).clamp(min=0), step_mm * stopping.cumsum(0)
        for memory_mm in MEMORIES_MM:
            survival = torch.exp(((crossed_mm - crossed_mm[:, None]) / memory_mm).clamp(-20, 0))
            births = survival.tril() * stopping * (step_mm / memory_mm)
            age = (births * behind_mm).sum(1) / (births.sum(1) + 0.01) / memory_mm
            features += [2 * births.sum(1) - 1, 2 * age.log1p() - 1]
        return torch.stack(features, dim=1)

    def _halo(self, anatomy: Anatomy, near: Lattice, source: Tensor, core_mm2: Tensor, shape: Tensor) -> Term:
        """Wide Gaussians on a coarse lattice: protons from nuclear collisions and large single scatters."""
        device, slice_mm = anatomy.device, anatomy.grid.spacing_xyz_mm[2]
        centre, reach = near.anchor_slice(anatomy.grid), HALO_REACH_MM / slice_mm
        lattice = replace(
            near,
            height_mm=Axis.covering(-HALO_REACH_MM, HALO_REACH_MM, HALO_STEP_MM),
            slices=Axis.covering(centre - reach, centre + reach, HALO_SLICE_STEP),
        )
        shares, widths_mm = shape.new_tensor(HALOS).T
        log_share, log_width = shape.chunk(2, dim=1)
        variance = (1.3 * core_mm2[:, None] + 8 + (widths_mm * torch.exp(0.5 * log_width)) ** 2)[..., None]
        amplitude = (source[:, None] * shares * log_share.exp())[..., None]
        # The spline that reads these coefficients adds a third of its squared step to each variance.
        across = gaussian(lattice.height_mm.nodes(device), variance - HALO_STEP_MM**2 / 3) * amplitude
        along = gaussian(lattice.z_mm(anatomy.grid, device), variance - (HALO_SLICE_STEP * slice_mm) ** 2 / 3)
        return Term(lattice, across.mT @ along)
