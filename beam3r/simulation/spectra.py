"""Random photon spectra, for weights that must serve any linac."""

from dataclasses import replace

import numpy as np

from beam3r.machine import Linac
from beam3r.machine.linac import HIGHEST_MEV

DRAWN = "drawn-spectrum"  # the name of such a machine
BINS = 40
LOWEST_MEV = 0.08
LINE_SHARE = 0.12  # of the spectra: narrow ones, such as cobalt's
# Steel's attenuation per g/cm2, rounded from NIST's table for iron (Hubbell and Seltzer, NISTIR 5632).
FILTER_MEV = 0.08, 0.1, 0.2, 0.5, 1, 2, 4, 8, 20
FILTER_CM2_PER_G = 0.595, 0.372, 0.146, 0.084, 0.060, 0.043, 0.033, 0.030, 0.032


def with_drawn_spectrum(machine: Linac, rng: np.random.Generator) -> Linac:
    """Bremsstrahlung of 3 to 20 MeV behind anything from no flattening filter to a thick one, or a line."""
    if rng.random() < LINE_SHARE:
        edges_mev, photons = np.exp(rng.uniform(np.log(0.8), np.log(9))) * np.array([0.9, 1.1]), np.ones(1)
    else:
        highest_mev = rng.choice(
            [rng.uniform(5, 7), np.exp(rng.uniform(np.log(3), np.log(HIGHEST_MEV))), rng.uniform(9, 20)]
        )
        edges_mev = np.geomspace(LOWEST_MEV, highest_mev, BINS + 1)
        middle_mev = np.sqrt(edges_mev[1:] * edges_mev[:-1])
        attenuation = np.exp(np.interp(np.log(middle_mev), np.log(FILTER_MEV), np.log(FILTER_CM2_PER_G)))
        energy_fluence = (1 - middle_mev / highest_mev) ** rng.uniform(0.6, 2)
        photons = energy_fluence * np.exp(
            -np.exp(rng.uniform(np.log(3), np.log(60))) * attenuation
        )  # bins widen with E
    edges, weights = tuple(edges_mev.round(4)), tuple((photons / photons.sum()).round(7))
    return replace(machine, name=DRAWN, spectrum_edges_mev=edges, spectrum_weights=weights)
