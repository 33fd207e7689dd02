"""From HU to density, composition and stopping power, by the tables of the DoseRAD2026 simulation."""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from beam3r.geometry.boxes import bounding_box
from beam3r.paths import RESOURCES

AIR_HU = -1024
MAX_HU = 4000
ELECTRON_MEV = 0.51099895
PROTON_MEV = 938.2720813
WATER_EXCITATION_EV = 78.0


@dataclass(frozen=True, eq=False)
class Tissues:
    """The calibration curve, and one array entry for each composition."""

    curve_hu: np.ndarray
    curve_density_g_cm3: np.ndarray
    upper_density_g_cm3: np.ndarray
    nominal_density_g_cm3: np.ndarray
    mean_excitation_ev: np.ndarray
    electrons_relative: np.ndarray  # electrons per gram, over water's
    mass_fractions: tuple[dict[int, float], ...]  # by atomic number

    def density_g_cm3(self, hu: np.ndarray) -> np.ndarray:
        return np.interp(hu, self.curve_hu, self.curve_density_g_cm3)

    def composition(self, density_g_cm3: np.ndarray) -> np.ndarray:
        index = np.searchsorted(self.upper_density_g_cm3, density_g_cm3, side="right")
        return index.clip(max=len(self.upper_density_g_cm3) - 1)

    def mass_stopping_ratio(self, energy_mev: float) -> np.ndarray:
        """Each composition's proton stopping power per gram, over water's."""
        bethe = stopping_number(energy_mev, self.mean_excitation_ev)
        return self.electrons_relative * bethe / stopping_number(energy_mev, WATER_EXCITATION_EV)


def stopping_number(energy_mev: float | np.ndarray, excitation_ev: float | np.ndarray) -> np.ndarray:
    """The bracket of Bethe's formula for a proton, without shell or density corrections."""
    gamma_squared = (1 + energy_mev / PROTON_MEV) ** 2
    return np.log(2e6 * ELECTRON_MEV * (gamma_squared - 1) / excitation_ev) - 1 + 1 / gamma_squared


@cache
def tissues() -> Tissues:
    stored = json.loads((RESOURCES / "tissues.json").read_bytes())
    rows = stored["tissues"]
    columns = {key: np.array([row[key] for row in rows]) for key in rows[0] if key != "mass_fractions"}
    fractions = tuple(
        {stored["elements"][name]["Z"]: share / sum(parts.values()) for name, share in parts.items()}
        for parts in (row["mass_fractions"] for row in rows)
    )
    return Tissues(np.array(stored["hu"]), np.array(stored["density_g_cm3"]), **columns, mass_fractions=fractions)


def fill_slices(mask_zyx: np.ndarray) -> np.ndarray:
    """Fill the holes of each slice. Labelling the background is much faster than SciPy's repeated dilation."""
    filled, box = np.zeros_like(mask_zyx), bounding_box(mask_zyx)
    framed = np.pad(~mask_zyx[box], [(0, 0), (1, 1), (1, 1)], constant_values=True)
    for plane, gaps in zip(filled[box], framed, strict=True):
        background, _ = ndimage.label(gaps)
        plane[:] = background[1:-1, 1:-1] != background[0, 0]
    return filled


def body_mask(hu_zyx: np.ndarray) -> np.ndarray:
    """Where dose is reported: above -1024 HU, with the holes of each axial slice filled."""
    return fill_slices(hu_zyx > AIR_HU)
