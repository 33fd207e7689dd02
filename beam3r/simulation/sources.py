"""Primary particles of a beam, from points of the unit cube."""

import numpy as np
from scipy import special

from beam3r.plan.beam_model import challenge_beam_models
from beam3r.plan.beams import Beam, Beamlet, ControlPoint


def nominal_histories(beam: Beam) -> float:
    """The number of primaries that one dose map stands for."""
    photon, proton = challenge_beam_models()
    if isinstance(beam, ControlPoint):
        return photon.photons_per_cm2 * photon.area_cm2(beam)
    return proton.protons_per_beamlet


def primaries(beam: Beam, uniform: np.ndarray) -> np.ndarray:
    """One row for each row of `uniform` (n, 3): position in mm, direction of any length, and energy in MeV."""
    rows = np.empty((len(uniform), 7), np.float32)
    if isinstance(beam, ControlPoint):
        _fill_photons(rows, beam, uniform)
    else:
        _fill_protons(rows, beam, uniform)
    return rows


def _fill_photons(rows: np.ndarray, point: ControlPoint, uniform: np.ndarray) -> None:
    model, _ = challenge_beam_models()
    left, right, lower, _ = model.openings_mm(point).T
    edges = np.r_[0, np.cumsum(right - left)]
    along = uniform[:, 0] * edges[-1]
    pair = np.searchsorted(edges[1:-1], along, side="right")
    travel_mm = along + (left - edges[:-1])[pair]
    x, y = point.direction_xy
    shares = np.r_[0, np.cumsum(model.spectrum_weights)]
    rows[:, :3] = np.subtract(point.isocenter_mm, [point.sad_mm * x, point.sad_mm * y, 0])
    rows[:, 3] = point.sad_mm * x + travel_mm * y
    rows[:, 4] = point.sad_mm * y - travel_mm * x
    rows[:, 5] = lower[pair] + model.leaf_width_mm * uniform[:, 1]
    rows[:, 6] = np.interp(uniform[:, 2] * shares[-1], shares, model.spectrum_edges_mev)


def _fill_protons(rows: np.ndarray, beamlet: Beamlet, uniform: np.ndarray) -> None:
    _, model = challenge_beam_models()
    x, y = beamlet.direction_xy
    normal = special.ndtri(uniform.clip(1e-9, 1 - 1e-9))
    rows[:, :3] = beamlet.source_mm + model.spot_mm(beamlet) * normal[:, :2] @ np.array([[y, -x, 0], [0, 0, 1]])
    rows[:, 3:6] = x, y, 0
    rows[:, 6] = (beamlet.energy_mev + model.spread_mev(beamlet.energy_mev) * normal[:, 2]).clip(0.1)
