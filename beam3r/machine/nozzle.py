"""A proton machine."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from beam3r.errors import InputError
from beam3r.plan.beams import Beamlet, Particle
from beam3r.settings import require_flag, require_name, require_rising, settle_number, settle_numbers

ENERGY_TOLERANCE_MEV = 1e-3
HIGHEST_MEV = 250.0


@dataclass(frozen=True)
class Nozzle:
    """Parallel Gaussian pencils with a Gaussian energy spread, interpolated between the rows of an energy table."""

    particle: ClassVar[Particle] = "proton"
    field: ClassVar[str] = "0 T"
    field_z_tesla: ClassVar[float] = 0.0

    name: str
    protons_per_beamlet: float
    upstream_wet_mm: float  # unless 0, the whole range loss before the patient, in place of the air's
    upstream_air: bool
    air_scatter_share: float  # of the variance that the air adds in position and angle
    energy_mev: tuple[float, ...]
    sigma_energy_mev: tuple[float, ...]
    sigma_spot_mm: tuple[float, ...]  # at the ray's source

    def __post_init__(self) -> None:
        require_name(self, "name")
        settle_number(self, "protons_per_beamlet", 1, 1e15)
        settle_number(self, "upstream_wet_mm", -10, 400)
        require_flag(self, "upstream_air")
        settle_number(self, "air_scatter_share", 0, 1)
        settle_numbers(self, "energy_mev", None, 1, HIGHEST_MEV)
        require_rising(self, "energy_mev", 1)
        settle_numbers(self, "sigma_energy_mev", len(self.energy_mev), 0, 20)
        settle_numbers(self, "sigma_spot_mm", len(self.energy_mev), 0.1, 50)

    @property
    def summary(self) -> str:
        before = f"air with scatter share {self.air_scatter_share:g}" if self.upstream_air else "vacuum"
        loss = f", {self.upstream_wet_mm:g} mm WET upstream" if self.upstream_wet_mm else ""
        return f"{self.energy_mev[0]:.4g} to {self.energy_mev[-1]:.4g} MeV protons, {self.field}, in {before}{loss}"

    def check(self, beamlet: Beamlet) -> None:
        """Refuse what this machine cannot deliver."""
        lowest, highest = self.energy_mev[0], self.energy_mev[-1]
        if not lowest - ENERGY_TOLERANCE_MEV <= beamlet.energy_mev <= highest + ENERGY_TOLERANCE_MEV:
            raise InputError(f"energy: the machine covers {lowest} to {highest} MeV, got {beamlet.energy_mev:g} MeV")
        beamlet.require_direction()

    def spot_mm(self, beamlet: Beamlet) -> float:
        if beamlet.sigma_spot_mm is not None:
            return beamlet.sigma_spot_mm
        return float(np.interp(beamlet.energy_mev, self.energy_mev, self.sigma_spot_mm))

    def spread_mev(self, energy_mev: float) -> float:
        return float(np.interp(energy_mev, self.energy_mev, self.sigma_energy_mev))
