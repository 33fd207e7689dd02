"""A photon spectrum in water: how its kerma falls with depth, and the two numbers that set its electrons."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from beam3r.machine import Linac

GY_PER_MEV_PER_GRAM = 1.602176634e-10
DEPTH_UNIT_MM = 200.0  # of water; attenuation coefficients are per this much
SAMPLES = 512  # equal shares of a spectrum's photons
TYPICAL_MEV, TYPICAL_WIDTH = 2.0, 0.7
# Energy in MeV, then water's attenuation and energy absorption in cm2/g (Hubbell and Seltzer, NISTIR 5632).
WATER = np.array(
    [
        (0.01, 5.329, 4.944),
        (0.02, 0.8096, 0.5503),
        (0.03, 0.3756, 0.1557),
        (0.05, 0.2269, 0.04223),
        (0.08, 0.1837, 0.02597),
        (0.1, 0.1707, 0.02546),
        (0.2, 0.1370, 0.02967),
        (0.3, 0.1186, 0.03192),
        (0.5, 0.09687, 0.03299),
        (0.8, 0.07865, 0.03206),
        (1.0, 0.07072, 0.03103),
        (1.5, 0.05754, 0.02833),
        (2.0, 0.04942, 0.02608),
        (3.0, 0.03969, 0.02281),
        (4.0, 0.03403, 0.02066),
        (6.0, 0.02770, 0.01806),
        (8.0, 0.02429, 0.01658),
        (10.0, 0.02219, 0.01566),
        (15.0, 0.01941, 0.01441),
        (20.0, 0.01813, 0.01382),
    ]
)


@dataclass(frozen=True, eq=False)
class Spectrum:
    """At a depth x, kerma is `kerma_gy_cm2` x exp(-attenuation x + hardening x2 / (x + 2)) for each photon per cm2."""

    kerma_gy_cm2: float
    attenuation: float
    hardening: float
    mean_mev: float  # geometric, weighted by kerma
    width: float  # the standard deviation of the energy's logarithm, with the same weights
    kerma_shares: np.ndarray  # of its samples
    attenuations_per_mm: np.ndarray

    @property
    def terms(self) -> tuple[float, ...]:
        """Each fitted constant of a model for any spectrum is a linear function of these."""
        hardness = math.log(self.mean_mev / TYPICAL_MEV)
        return 1.0, hardness, 0.5 * hardness**2, 0.5 * (self.width - TYPICAL_WIDTH)

    def transmission(self, water_mm: float) -> float:
        return float(self.kerma_shares @ np.exp(-self.attenuations_per_mm * water_mm))


TERMS = 4


@lru_cache(256)
def spectrum_of(machine: Linac) -> Spectrum:
    photons = np.r_[0, np.cumsum(machine.spectrum_weights)]
    # The hardest photons are few but carry much, so samples crowd towards them.
    bounds = 1 - np.linspace(1, 0, SAMPLES + 1) ** 2
    energy_mev = np.interp((bounds[1:] + bounds[:-1]) / 2 * photons[-1], photons, machine.spectrum_edges_mev)
    log_mev, (known, *columns) = np.log(energy_mev.clip(WATER[0, 0])), np.log(WATER).T
    attenuation, absorption = (np.exp(np.interp(log_mev, known, column)) for column in columns)
    kerma = np.diff(bounds) * energy_mev * absorption * GY_PER_MEV_PER_GRAM
    shares, per_mm = kerma / kerma.sum(), attenuation / 10

    depth = np.linspace(0, 2.5, 26)
    surviving = np.exp(-np.outer(depth * DEPTH_UNIT_MM, per_mm)) @ shares
    paths = np.c_[np.ones_like(depth), -depth, depth**2 / (depth + 2)] * np.sqrt(surviving)[:, None]
    level, slope, hardening = np.linalg.lstsq(paths, np.log(surviving) * np.sqrt(surviving), rcond=None)[0].tolist()
    mean = float(shares @ log_mev)
    width = math.sqrt(shares @ (log_mev - mean) ** 2)
    return Spectrum(float(kerma.sum()) * math.exp(level), slope, hardening, math.exp(mean), width, shares, per_mm)
