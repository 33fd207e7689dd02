"""The air between a beam's source and the patient."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from beam3r.geometry.lattice import BeamFrame
from beam3r.machine import Linac, Nozzle
from beam3r.physics.bragg import LEAST_CROSSING_MEV, energy_mev_at, momentum_speed_mev, range_mm
from beam3r.physics.spectrum import spectrum_of
from beam3r.plan.beams import Beamlet

AIR_ELECTRON_DENSITY = 1.084e-3  # relative to water; dry, at 1.205 mg/cm3
AIR_STOPPING_POWER = 1.065e-3  # relative to water, by Bethe's formula
AIR_RADIATION_LENGTH_MM = 303_900.0
# Rossi's constant, for the one Gaussian that gives a spot the central fluence that it has in Geant4, tails and all.
# That is 10.7 to 12 MeV for spots of 4.5 to 7.5 mm at 32 to 200 MeV, after 0.87 m of air.
SCATTERING_MEV = 11.2

Depth = TypeVar("Depth", float, Tensor)


@dataclass(frozen=True)
class Pencil:
    """A beamlet as it reaches the patient."""

    energy_mev: float  # at its source; `wet_mm` holds what it has lost since
    source_spot_mm: float
    frame: BeamFrame
    span_mm: tuple[float, float]  # the depths at which the air ends, and the patient does
    air_mm: float
    wet_mm: float
    angle_rad2: float  # the variance that the air has added

    def air_variance_mm2(self, depth_mm: Depth) -> Depth:
        """Fermi-Eyges, a distance d behind a slab of thickness L: the angle's variance x (L2 / 3 + L d + d2)."""
        behind_mm = depth_mm - self.span_mm[0]
        return self.angle_rad2 * (self.air_mm**2 / 3 + behind_mm * (self.air_mm + behind_mm))

    def with_air(self, stopping: Tensor) -> Tensor:
        """Stopping powers with air in the patient's vacuum, such as between an arm and the body."""
        return stopping + (AIR_STOPPING_POWER - stopping.abs()).clamp_(min=0) if self.air_mm else stopping

    @property
    def spot_mm(self) -> float:
        return math.sqrt(self.source_spot_mm**2 + self.air_variance_mm2(self.span_mm[0]))


def through_air(beamlet: Beamlet, machine: Nozzle, span_mm: tuple[float, float]) -> Pencil:
    air_mm = max(math.dist(beamlet.source_mm, beamlet.target_mm) + span_mm[0], 0) * machine.upstream_air
    air_wet_mm = AIR_STOPPING_POWER * air_mm
    # Early kicks move a proton most, so the energy that counts is that of a quarter of the way.
    energy_mev = max(float(energy_mev_at(np.array(range_mm(beamlet.energy_mev) - air_wet_mm / 4))), LEAST_CROSSING_MEV)
    angle_rad2 = (SCATTERING_MEV / momentum_speed_mev(energy_mev)) ** 2 * air_mm / AIR_RADIATION_LENGTH_MM
    return Pencil(
        beamlet.energy_mev,
        machine.spot_mm(beamlet),
        BeamFrame(beamlet.target_mm, beamlet.direction_xy),
        span_mm,
        air_mm,
        machine.upstream_wet_mm or air_wet_mm,
        machine.air_scatter_share * angle_rad2,
    )


def photon_transmission(machine: Linac, skin_mm: float) -> float:
    """The share of the beam's kerma that reaches the skin, at this distance from the source."""
    air_mm = (skin_mm + machine.air_before_source_mm) * machine.upstream_air
    return spectrum_of(machine).transmission(AIR_ELECTRON_DENSITY * air_mm)
