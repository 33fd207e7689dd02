"""Primary particles of a beam, from points of the unit cube."""

import numpy as np
import torch
from scipy import special
from torch import Tensor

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
        rows[:] = photons(beam, machine, torch.from_numpy(uniform)).numpy()
    else:
        assert isinstance(beam, Beamlet) and isinstance(machine, Nozzle)
        _fill_protons(rows, beam, machine, uniform)
    return rows


def photons(point: ControlPoint, machine: Linac, uniform: Tensor) -> Tensor:
    """The same rows, on the device of `uniform`."""

    def drawn(weights: np.ndarray, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """A bin by its weight, and the place within it."""
        edges = uniform.new_tensor(np.r_[0, np.cumsum(weights)] / weights.sum())
        index = torch.searchsorted(edges[1:-1], uniform.contiguous(), right=True)
        return index, ((uniform - edges[index]) / edges.diff()[index].clamp(min=1e-30)).clamp_(0, 1)

    left, right, lower, upper = (openings_mm := machine.openings_mm(point)).T
    pair, travel = drawn((right - left) * (upper - lower), uniform[:, 0])
    corners_mm = uniform.new_tensor(openings_mm)[pair]
    across_mm = corners_mm[:, ::2].lerp(corners_mm[:, 1::2], torch.stack([travel, uniform[:, 1]], dim=1))
    axes, edges_mev = uniform.new_tensor(point.axes), uniform.new_tensor(machine.spectrum_edges_mev)
    direction = point.sad_mm * axes[0] + across_mm[:, :1] * axes[1] + across_mm[:, 1:] * axes[2]
    index, share = drawn(np.array(machine.spectrum_weights), uniform[:, 2])
    source_mm = uniform.new_tensor(point.isocenter_mm - point.sad_mm * point.axes[0]).expand(len(uniform), 3)
    return torch.cat([source_mm, direction, edges_mev[index].lerp(edges_mev[index + 1], share)[:, None]], dim=1)


def _fill_protons(rows: np.ndarray, beamlet: Beamlet, machine: Nozzle, uniform: np.ndarray) -> None:
    gantry_deg, couch_deg = gantry_and_couch_deg_of(beamlet.direction)
    across = beam_axes(gantry_deg, couch_deg=couch_deg)[1:]
    normal = special.ndtri(uniform.clip(1e-9, 1 - 1e-9))
    rows[:, :3] = beamlet.source_mm + machine.spot_mm(beamlet) * normal[:, :2] @ across
    rows[:, 3:6] = beamlet.direction
    rows[:, 6] = (beamlet.energy_mev + machine.spread_mev(beamlet.energy_mev) * normal[:, 2]).clip(0.1)
