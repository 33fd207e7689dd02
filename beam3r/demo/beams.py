"""Beams that cover the phantom's target."""

import itertools

import numpy as np

from beam3r.demo.phantom import BODY_HALF_XY_MM, TARGET_MM, TARGET_RADIUS_MM
from beam3r.geometry.frames import beam_axes
from beam3r.geometry.grid import as_vector
from beam3r.machine import challenge_machine
from beam3r.plan.beams import Beam, Beamlet, ControlPoint

PHOTON_ANGLES_DEG, PHOTON_MARGIN_MM = range(0, 360, 40), 7.0
PROTON_ANGLES_DEG, PROTON_MARGIN_MM = (-20, 20), 6.0
SPOT_STEP_MM, LAYER_STEP_MM = 13.0, 6.5
RANGE_MM_AT_1_MEV, RANGE_EXPONENT = 0.022, 1.77  # the Bragg-Kleeman rule for water


def photon_beams() -> list[Beam]:
    """Round fields from all sides."""
    machine = challenge_machine("photon")
    leaf_mm = (np.arange(machine.leaf_pairs) - (machine.leaf_pairs - 1) / 2) * machine.leaf_width_mm
    half_mm = np.sqrt(np.maximum((TARGET_RADIUS_MM + PHOTON_MARGIN_MM) ** 2 - leaf_mm**2, 0)).round(1)
    left_mm, right_mm = tuple((0 - half_mm).tolist()), tuple(half_mm.tolist())
    return [ControlPoint(float(angle), TARGET_MM, machine.sad_mm, left_mm, right_mm) for angle in PHOTON_ANGLES_DEG]


def proton_beams() -> list[Beam]:
    """Two anterior fields, whose Bragg peaks lie on a lattice through the target."""
    beamlets: list[Beam] = []
    steps = np.array([SPOT_STEP_MM, SPOT_STEP_MM, LAYER_STEP_MM])
    lattice_mm = np.array(list(itertools.product((-1, 0, 1), (-1, 0, 1), np.arange(-2.5, 3)))) * steps
    spots_mm = lattice_mm[np.linalg.norm(lattice_mm, axis=1) <= TARGET_RADIUS_MM + PROTON_MARGIN_MM]
    for along, across, _ in map(beam_axes, PROTON_ANGLES_DEG):
        for side_mm, z_mm, deeper_mm in spots_mm:
            target_mm = TARGET_MM + side_mm * across + (0, 0, z_mm)
            range_mm = _depth_mm(target_mm, along) + deeper_mm + LAYER_STEP_MM / 2  # a peak lies before the range's end
            energy_mev = round(float(range_mm / RANGE_MM_AT_1_MEV) ** (1 / RANGE_EXPONENT), 1)
            source_mm = target_mm - 1000 * along
            beamlets.append(Beamlet(as_vector(source_mm.round(3)), as_vector(target_mm.round(3)), energy_mev))
    return beamlets


def _depth_mm(point_mm: np.ndarray, along: np.ndarray) -> float:
    """How far back the ray through a point entered the body's ellipse."""
    point, step = point_mm[:2] / BODY_HALF_XY_MM, along[:2] / BODY_HALF_XY_MM
    return float(np.roots([step @ step, -2 * point @ step, point @ point - 1]).max())
