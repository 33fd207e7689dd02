"""The treatment machine that a set of weights was trained for, and the beams that it can deliver."""

import json
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from beam3r.errors import InputError
from beam3r.paths import RESOURCES
from beam3r.plan.beams import Beamlet, ControlPoint

ENERGY_TOLERANCE_MEV = 1e-3
MAX_RAY_SLOPE = 1e-5  # 0.01 mm over the metre from source to target: rounding in a plan file
LARGEST_FIELD_CM2 = 450.0  # training goes up to 20 x 20 cm
SPOT_LIMITS_MM = (3.0, 10.0)


@dataclass(frozen=True)
class PhotonBeamModel:
    """A point source with flat fluence behind an ideal MLC, in a uniform magnetic field along z."""

    sad_mm: float
    leaf_pairs: int
    leaf_width_mm: float
    jaw_mm: float
    field_z_tesla: float
    photons_per_cm2: float
    spectrum_edges_mev: tuple[float, ...]
    spectrum_weights: tuple[float, ...]

    def check(self, point: ControlPoint) -> None:
        if abs(point.sad_mm - self.sad_mm) > 0.01:
            raise InputError(f"SAD: the beam model has {self.sad_mm:g} mm, got {point.sad_mm:g} mm")
        for field, tips in ("mlc_left_int_mm", point.left_mm), ("mlc_right_int_mm", point.right_mm):
            if len(tips) != self.leaf_pairs:
                raise InputError(f"{field}: the beam model's MLC has {self.leaf_pairs} leaf pairs, got {len(tips)}")
        if not np.isfinite([point.gantry_deg, *point.isocenter_mm, *point.left_mm, *point.right_mm]).all():
            raise InputError("gantry_angle, iso_center and leaf positions must be finite numbers")
        if (area_cm2 := self.area_cm2(point)) > LARGEST_FIELD_CM2:
            raise InputError(
                f"leaf positions: the aperture is {area_cm2:g} cm2; the limit is {LARGEST_FIELD_CM2:g} cm2"
            )

    def openings_mm(self, point: ControlPoint) -> np.ndarray:
        """One row for each open leaf pair: left, right, lower and upper edge in the isocentre plane."""
        left, right = np.clip([point.left_mm, point.right_mm], -self.jaw_mm, self.jaw_mm)
        lower = (np.arange(self.leaf_pairs) - self.leaf_pairs / 2) * self.leaf_width_mm
        return np.c_[left, right, lower, lower + self.leaf_width_mm][right > left]

    def area_cm2(self, point: ControlPoint) -> float:
        left, right, _, _ = self.openings_mm(point).T
        return float((right - left).sum() * self.leaf_width_mm / 100)


@dataclass(frozen=True)
class ProtonBeamModel:
    """Parallel Gaussian pencils with a Gaussian energy spread, interpolated between the rows of an energy table."""

    protons_per_beamlet: float
    upstream_wet_mm: float
    energy_mev: tuple[float, ...]
    sigma_energy_mev: tuple[float, ...]
    sigma_spot_mm: tuple[float, ...]

    def check(self, beamlet: Beamlet) -> None:
        lowest, highest = self.energy_mev[0], self.energy_mev[-1]
        if not lowest - ENERGY_TOLERANCE_MEV <= beamlet.energy_mev <= highest + ENERGY_TOLERANCE_MEV:
            raise InputError(f"energy: the beam model covers {lowest} to {highest} MeV, got {beamlet.energy_mev:g} MeV")
        x, y, z = np.subtract(beamlet.target_mm, beamlet.source_mm)
        if not 0 < math.hypot(x, y, z) < math.inf:
            raise InputError("ray_source and ray_target must be two different, finite points")
        if abs(z) > MAX_RAY_SLOPE * math.hypot(x, y):
            raise InputError(f"ray_target: the ray leaves the axial plane by {z:g} mm; only coplanar rays are modelled")
        narrowest, widest = SPOT_LIMITS_MM
        if not narrowest <= self.spot_mm(beamlet) <= widest:
            raise InputError(f"sigma_spot_mm: expected {narrowest:g} to {widest:g} mm, got {beamlet.sigma_spot_mm} mm")

    def spot_mm(self, beamlet: Beamlet) -> float:
        if beamlet.sigma_spot_mm is not None:
            return beamlet.sigma_spot_mm
        return float(np.interp(beamlet.energy_mev, self.energy_mev, self.sigma_spot_mm))

    def spread_mev(self, energy_mev: float) -> float:
        return float(np.interp(energy_mev, self.energy_mev, self.sigma_energy_mev))


def with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    """JSON's lists as the tuples that frozen dataclasses hold."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}


@cache
def challenge_beam_models() -> tuple[PhotonBeamModel, ProtonBeamModel]:
    """The DoseRAD2026 machine."""
    stored = json.loads((RESOURCES / "beam_model.json").read_bytes())
    return PhotonBeamModel(**with_tuples(stored["photon"])), ProtonBeamModel(**with_tuples(stored["proton"]))
