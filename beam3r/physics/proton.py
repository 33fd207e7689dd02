"""The analytic dose of a proton beamlet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from beam3r.errors import InputError
from beam3r.geometry.lattice import Axis, BeamFrame, Lattice
from beam3r.kernels.paths import interpolate, path_dose
from beam3r.kernels.rays import RESIDUAL, SCATTERING, STOPPING, WEIGHT, WET, nearest, trace
from beam3r.kernels.transfer import HOST, download, upload
from beam3r.machine import Nozzle
from beam3r.physics.air import Pencil, through_air
from beam3r.physics.bragg import STEP_MM, BraggCurve, BraggModel, scaled_energy
from beam3r.physics.memory import remembered
from beam3r.physics.scattering import displacement_variance, path_shifts
from beam3r.physics.tissue import AIR_HU, WATER_EXCITATION_EV, stopping_number, tissues
from beam3r.physics.view import EVERY_HU, Anatomy, BeamView, Physics, Term, gaussian, perceptron, sharpened, slope
from beam3r.plan.beams import Beamlet

GY_PER_MEV_PER_MM3 = 1.602176634e-7  # of water
REFERENCE_MEV = 80.0  # the patient holds stopping powers at this energy
PATHS = 128
FAINTEST_RAY = 2e-3  # of the spot's peak fluence
CORE_SIGMAS, WIDEST_CORE_MM = 3.3, 54.0
LONGEST_AIR_MM, WIDEST_SPOT_MM = 3000.0, 13.0  # at the skin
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

    traced: Tensor  # see kernels.rays
    profiles: tuple[Tensor, Tensor]  # of the entering fluence along height and z, with peak 1, on the host
    meets_image: Tensor  # 1 for a slice of the image and almost 0 beyond its ends, on the host
    shares: Tensor  # of the entering fluence, on each ray
    means: Tensor  # of stopping power, WET and scattering in each plane, favouring the rays that go on furthest


class ProtonPhysics(Physics):
    """A Gaussian core whose depth dose is averaged over scattered paths, and a nuclear halo around it.

    Protons reach one point by different paths, and so with different range left. In lung that mixing shapes the
    peak. The paths give only the mixing; fluence stays analytic, so uniform tissue has no sampling noise.
    """

    tissue_properties: Tensor
    memories_mm: Tensor
    halos: Tensor

    def __init__(self, node_spacing_mm: tuple[float, float]) -> None:
        super().__init__()
        self.node_spacing_mm = node_spacing_mm
        self.bragg = BraggModel()
        self.stopping_gain = nn.Parameter(torch.zeros(15))  # in per cent, evenly over the tabulated stopping powers
        self.sharpening = nn.Parameter(torch.tensor(0.17))
        self.lateral = perceptron(8 + 2 * len(MEMORIES_MM), 48, 3 + 2 * len(HALOS))
        self.register_buffer("tissue_properties", torch.tensor(_tissue_properties()).float(), persistent=False)
        self.register_buffer("memories_mm", torch.tensor(MEMORIES_MM), persistent=False)
        self.register_buffer("halos", torch.tensor(HALOS), persistent=False)

    def quantity_by_hu(self) -> np.ndarray:
        """Stopping power relative to water."""
        return _stopping_by_hu() * (EVERY_HU > AIR_HU)

    def medium_by_hu(self) -> np.ndarray:
        return _stopping_by_hu() / tissues().density_g_cm3(EVERY_HU)

    def check(self, anatomy: Anatomy, beamlet: Beamlet, machine: Nozzle) -> None:
        self._pencil(anatomy, beamlet, machine)

    def forward(self, anatomy: Anatomy, beamlet: Beamlet, machine: Nozzle) -> BeamView | None:
        return self.views(anatomy, [beamlet], machine)[0]

    def views(self, anatomy: Anatomy, beams: Sequence[Beamlet], machine: Nozzle) -> list[BeamView | None]:
        """Scout on a few rays for where each beam stops and how wide it grows, and cover just that."""
        pencils = {i: pencil for i, beamlet in enumerate(beams) if (pencil := self._pencil(anatomy, beamlet, machine))}
        curves = {i: self.bragg(beams[i].energy_mev, machine.spread_mev(beams[i].energy_mev)) for i in pencils}
        scouted = download([self._scout(anatomy, pencil, curves[i]) for i, pencil in pencils.items()])
        unit_gy = GY_PER_MEV_PER_MM3 * machine.protons_per_beamlet
        views: list[BeamView | None] = [None] * len(beams)
        for (i, pencil), found in zip(pencils.items(), scouted, strict=True):
            views[i] = self._view(anatomy, pencil, curves[i], self._fitted(anatomy, pencil, found), unit_gy)
        return views

    def _view(self, anatomy: Anatomy, pencil: Pencil, curve: BraggCurve, lattice: Lattice, unit_gy: float) -> BeamView:
        device, depth_step_mm, slice_mm = anatomy.device, lattice.depth_mm.step, anatomy.grid.spacing_xyz_mm[2]
        halves = anatomy.field.on(replace(lattice, depth_mm=lattice.depth_mm.halved()))  # WET must miss no voxel
        rays = self._rays(anatomy, lattice, pencil.with_air(halves[::2].lerp(halves[1::2], 0.5)), pencil, curve)
        power = rays.means[SCATTERING]
        spread_mm2 = displacement_variance(power, depth_step_mm)
        shifts = path_shifts(power, (depth_step_mm, lattice.height_mm.step, slice_mm), PATHS)
        depth_dose = self._mixed_depth_dose(rays, shifts, curve, depth_step_mm, pencil.wet_mm)

        plane_dose = depth_dose.flatten(1) @ rays.shares.flatten()
        shape = self.lateral(self._plane_features(rays, pencil, curve, spread_mm2, plane_dose, depth_step_mm))
        gain, log_spread, offset_mm2 = shape[:, :3, None].unbind(1)
        spot_mm2 = pencil.source_spot_mm**2 + pencil.air_variance_mm2(lattice.depth_mm.nodes(device)) * nearest(
            curve.upstream_scattering, rays.means[WET] / STEP_MM
        )
        core_mm2 = spot_mm2[:, None] + spread_mm2[:, None] * torch.exp(0.5 * log_spread) + 2 * torch.tanh(offset_mm2)
        across = gaussian(lattice.height_mm.nodes(device), core_mm2 - 0.25) * unit_gy * torch.exp(0.2 * gain)
        fluence = (
            across[:, :, None] * gaussian(lattice.z_mm(anatomy.grid, device), core_mm2 + slice_mm**2 / 12)[:, None]
        )
        core = sharpened(depth_dose * fluence, self.sharpening, axis=0)

        peak_mev_per_mm = curve.peak_mev_per_mm
        level_gy = unit_gy * peak_mev_per_mm / (2 * math.pi * (pencil.spot_mm**2 + (0.023 * curve.range_mm) ** 2))
        envelope = fluence.detach() * (0.3 * peak_mev_per_mm)
        excess_mm2 = displacement_variance(rays.traced[SCATTERING] - power[:, None, None], depth_step_mm)
        inputs = [
            rays.traced[STOPPING] - 0.6,
            core * (3 / level_gy),
            (envelope * (3 / level_gy)).sqrt(),
            torch.tanh(rays.traced[RESIDUAL] / (8 * curve.width_mm)),
            depth_dose * (2 / peak_mev_per_mm),
            torch.tanh(excess_mm2 * (4 / core_mm2.detach()[..., None])),
        ]
        source = unit_gy * (plane_dose + 0.02 * peak_mev_per_mm)
        halo = self._halo(anatomy, lattice, source, spot_mm2 + spread_mm2, shape[:, 3:])
        return BeamView(
            lattice, inputs, pencil.energy_mev, core, (core, slope(core.detach(), axis=0), envelope), (halo,)
        )

    def _pencil(self, anatomy: Anatomy, beamlet: Beamlet, machine: Nozzle) -> Pencil | None:
        """None for a beam that meets no matter."""
        frame = BeamFrame(beamlet.target_mm, beamlet.direction_xy)
        source_mm = math.dist(beamlet.source_mm, beamlet.target_mm)
        # How far the beam reaches sideways depends on where it enters. The middle of the patient is near enough.
        middle_mm = float(frame.to_beam(anatomy.grid.to_mm(np.array(anatomy.grid.shape_zyx[::-1]) / 2))[0])
        half_mm = CORE_SIGMAS * through_air(beamlet, machine, (middle_mm, middle_mm)).spot_mm
        centre, reach = anatomy.grid.to_index(beamlet.target_mm)[2], half_mm / anatomy.grid.spacing_xyz_mm[2]
        span_mm = anatomy.depth_span_mm(frame, source_mm, (0, 0), 0, half_mm)
        if span_mm is None or not -reach < centre < anatomy.grid.shape_zyx[0] - 1 + reach:
            return None
        pencil = through_air(beamlet, machine, (span_mm[0] - SKIN_MM, span_mm[1] + SKIN_MM))
        if pencil.air_mm > LONGEST_AIR_MM or pencil.spot_mm > WIDEST_SPOT_MM:
            raise InputError(
                f"ray_source: the beam crosses {pencil.air_mm:.0f} mm of air, and enters with a sigma of"
                f" {pencil.spot_mm:.1f} mm; the limits are {LONGEST_AIR_MM:g} and {WIDEST_SPOT_MM:g} mm"
            )
        return pencil

    def _covering(
        self,
        anatomy: Anatomy,
        frame: BeamFrame,
        span_mm: tuple[float, float],
        half_mm: float,
        step_mm: float,
        multiple: int,
    ) -> Lattice:
        centre, reach = anatomy.grid.to_index(frame.anchor_mm)[2], half_mm / anatomy.grid.spacing_xyz_mm[2]
        return Lattice(
            frame,
            Axis.covering(*span_mm, self.node_spacing_mm[0], 2 * multiple, 2 * multiple),
            Axis.covering(-half_mm, half_mm, step_mm, 2 * multiple),
            Axis.covering(centre - reach + 1, centre + reach - 1, 1, multiple),
        )

    def _scout(self, anatomy: Anatomy, pencil: Pencil, curve: BraggCurve) -> Tensor:
        """The share of the beam that still moves in each plane, followed by each plane's scattering power."""
        scout = self._covering(anatomy, pencil.frame, pencil.span_mm, 3 * pencil.spot_mm, pencil.spot_mm / 2, 1)
        rays = self._rays(anatomy, scout, anatomy.field.on(scout), pencil, curve)
        moving = (rays.traced[WET] < curve.range_mm + 3 * curve.width_mm).flatten(1).float() @ rays.shares.flatten()
        return torch.cat([moving, rays.means[SCATTERING]])

    def _fitted(self, anatomy: Anatomy, pencil: Pencil, scouted: np.ndarray) -> Lattice:
        (moving, power), (depth_step_mm, height_step_mm) = torch.from_numpy(scouted).view(2, -1), self.node_spacing_mm
        depths, planes = Axis.covering(*pencil.span_mm, depth_step_mm, 2, 2), max(int((moving > 0.002).sum()), 1)
        end_mm = min(depths.start + planes * depth_step_mm + PAST_RANGE_MM, depths.end)
        bulk_mm2 = float((displacement_variance(power, depth_step_mm) * moving.sqrt()).max())
        spot_mm2 = pencil.source_spot_mm**2 + pencil.air_variance_mm2(end_mm)
        half_mm = min(CORE_SIGMAS * math.sqrt(spot_mm2 + bulk_mm2) - 2, WIDEST_CORE_MM)
        return self._covering(anatomy, pencil.frame, (pencil.span_mm[0], end_mm), half_mm, height_step_mm, 4)

    def _rays(self, anatomy: Anatomy, lattice: Lattice, stopping: Tensor, pencil: Pencil, curve: BraggCurve) -> _Rays:
        offsets_mm = lattice.height_mm.nodes(HOST), lattice.z_mm(anatomy.grid, HOST)
        across, along = (
            torch.exp((-0.5 * (offset_mm / pencil.spot_mm) ** 2).clamp(min=-20)) for offset_mm in offsets_mm
        )
        slices = lattice.slices.nodes(HOST)
        meets_image = ((slices > -0.5) & (slices < anatomy.grid.shape_zyx[0] - 0.5)).float().clamp(min=1e-6)
        shares = upload(torch.outer(across / across.sum(), meets_image * along / along.sum()), anatomy.device)
        units = lattice.depth_mm.step, pencil.wet_mm, 1 / STEP_MM, 1 / TISSUE_KNOTS[1]
        traced = trace(stopping, shares, curve.by_wet, self.tissue_properties[1], *units)
        weights = traced[WEIGHT].flatten(1)
        means = (traced[:WEIGHT].flatten(2) * weights).sum(2) / weights.sum(1)
        return _Rays(traced, (across, along), meets_image, shares, means)

    @remembered
    def _stopping_factors(self) -> Tensor:
        knots = torch.linspace(0, len(self.stopping_gain) - 1, len(TISSUE_KNOTS), device=self.stopping_gain.device)
        return 1 + interpolate(self.stopping_gain, knots) / 100

    def _mixed_depth_dose(
        self, rays: _Rays, shifts: Tensor, curve: BraggCurve, step_mm: float, upstream_mm: float
    ) -> Tensor:
        """The mean energy loss per mm of the protons that reach each node."""
        # Stopping powers drift with energy, by an amount that each tissue's excitation energy sets.
        inverse, stopping = nearest(curve.inverse_stopping_number, rays.means[WET] / STEP_MM), rays.traced[STOPPING]
        change = inverse - 1 / stopping_number(REFERENCE_MEV, WATER_EXCITATION_EV)
        factors = torch.addcmul(self._stopping_factors(), change[:, None], self.tissue_properties[0])
        knot = (stopping / TISSUE_KNOTS[1] + 0.5).clamp_(0, len(TISSUE_KNOTS) - 1).long()
        thickness = stopping * (factors * (step_mm / STEP_MM)).gather(1, knot.flatten(1)).view(knot.shape)
        thickness[0].add_(upstream_mm / STEP_MM)

        profiles, starts, moved, device = [], [], [], shifts.device
        for profile, shift in zip(rays.profiles, shifts.unbind(2), strict=True):
            lit, count = (profile > FAINTEST_RAY).nonzero(), len(profile)
            starts.append(int(lit[0]))
            profiles.append(profile[starts[-1] : int(lit[-1]) + 1])
            padded = upload(nn.functional.pad(profile * (profile > FAINTEST_RAY), (count, count)), device)
            moved.append(padded.unfold(0, count, 1)[(count - shift.T).clamp(0, 2 * count)])
        # Protons that pass the image's ends meet nothing, and so never scatter into it.
        profiles[1] = profiles[1] * rays.meets_image[starts[1] : starts[1] + len(profiles[1])]
        fluence, nodes = upload(torch.outer(*profiles), device), shifts + upload(starts, device, shifts.dtype)
        return path_dose(thickness, fluence, nodes, curve.dose_mev_per_mm) / (moved[0].mT @ moved[1] + 1e-8)

    def _plane_features(
        self, rays: _Rays, pencil: Pencil, curve: BraggCurve, spread_mm2: Tensor, plane_dose: Tensor, step_mm: float
    ) -> Tensor:
        """What sets the lateral shape in each plane: the state of the beam, and how far back its halo was born."""
        wet_mm, stopping = rays.means[WET], rays.means[STOPPING].clamp(min=0)
        features = [
            torch.full_like(wet_mm, scaled_energy(pencil.energy_mev)),
            torch.full_like(wet_mm, pencil.spot_mm / 2 - 3),
            (2 * wet_mm / curve.range_mm).clamp(max=3) - 1,
            torch.tanh((wet_mm - curve.range_mm) / (3 * curve.width_mm)),
            torch.tanh((wet_mm - curve.range_mm) / 30),
            spread_mm2.log1p() / 2 - 1,
            2 * (plane_dose / curve.peak_mev_per_mm).detach() - 1,
            2 * stopping - 1,
        ]
        depth_mm = Axis(0, step_mm, len(wet_mm)).nodes(wet_mm.device)
        behind_mm, crossed_mm = (depth_mm[:, None] - depth_mm).clamp(min=0), step_mm * stopping.cumsum(0)
        memory_mm = self.memories_mm[:, None]
        survival = torch.exp(((crossed_mm - crossed_mm[:, None]) / memory_mm[..., None]).clamp(-20, 0))
        births = survival.tril() * (stopping * step_mm / memory_mm)[:, None]
        born = births.sum(2)
        age = (births * behind_mm).sum(2) / (born + 0.01) / memory_mm
        features += (2 * torch.stack([born, age.log1p()], dim=1) - 1).flatten(0, 1)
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
        shares, widths_mm = self.halos.T
        log_share, log_width = shape.chunk(2, dim=1)
        variance = (1.3 * core_mm2[:, None] + 8 + (widths_mm * torch.exp(0.5 * log_width)) ** 2)[..., None]
        amplitude = (source[:, None] * shares * log_share.exp())[..., None]
        # The spline that reads these coefficients adds a third of its squared step to each variance.
        across = gaussian(lattice.height_mm.nodes(device), variance - HALO_STEP_MM**2 / 3) * amplitude
        along = gaussian(lattice.z_mm(anatomy.grid, device), variance - (HALO_SLICE_STEP * slice_mm) ** 2 / 3)
        return Term(lattice, across.mT @ along)
