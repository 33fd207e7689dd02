"""Primary particles of a beam, from points of the unit cube."""

import numpy as np
from scipy import special

from beam3r.geometry.frames import beam_axes, gantry_and_couch_deg_of
from beam3r.machine import Linac, Machine, Nozzle
from beam3r.plan.beams import Beam, Beamlet, ControlPoint


def nominal_histories(beam: Beam, machine: Machine) -> float:
    """The number of primaries that one dose map stands for."""
    if isinstance(machine, Nozzle):
        return machine.protons_per_beamlet
    assert isinstance(beam, ControlPoint)
    return machine.photons_per_cm2 * machine.area_cm2(beam)


def primaries(beam: Beam, machine: Machine, uniform: np.ndarray) -> np.ndarray:
    """One row for each row of `uniform` (n, 3): position in mm, direction of any length, and energy in MeV."""
    rows = np.empty((len(uniform), 7), np.float32)
    if isinstance(beam, ControlPoint) and isinstance(machine, Linac):
        _fill_photons(rows, beam, machine, uniform)
    else:
        assert isinstance(beam, Beamlet) and isinstance(machine, Nozzle)
        _fill_protons(rows, beam, machine, uniform)
    return rows


def _fill_photons(rows: np.ndarray, point: ControlPoint, machine: Linac, uniform: np.ndarray) -> None:
    left, right, lower, upper = machine.openings_mm(point).T
    edges = np.r_[0, np.cumsum((right - left) * (upper - lower))]
    along = uniform[:, 0] * edges[-1]
    pair = np.searchsorted(edges[1:-1], along, side="right")
    travel_mm = left[pair] + (along - edges[pair]) / (upper - lower)[pair]
    direction, *across = point.axes
    shares = np.r_[0, np.cumsum(machine.spectrum_weights)]
    rows[:, :3] = np.subtract(point.isocenter_mm, point.sad_mm * direction)
    stacking_mm = lower[pair] + (upper - lower)[pair] * uniform[:, 1]
    rows[:, 3:6] = point.sad_mm * direction + np.c_[travel_mm, stacking_mm] @ np.array(across)
    rows[:, 6] = np.interp(uniform[:, 2] * shares[-1], shares, machine.spectrum_edges_mev)


def _fill_protons(rows: np.ndarray, beamlet: Beamlet, machine: Nozzle, uniform: np.ndarray) -> None:
    gantry_deg, couch_deg = gantry_and_couch_deg_of(beamlet.direction)
    across = beam_axes(gantry_deg, couch_deg=couch_deg)[1:]
    normal = special.ndtri(uniform.clip(1e-9, 1 - 1e-9))
    rows[:, :3] = beamlet.source_mm + machine.spot_mm(beamlet) * normal[:, :2] @ across
    rows[:, 3:6] = beamlet.direction
    rows[:, 6] = (beamlet.energy_mev + machine.spread_mev(beamlet.energy_mev) * normal[:, 2]).clip(0.1)
