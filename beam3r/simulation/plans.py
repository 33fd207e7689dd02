"""Random beams like the challenge's, and beyond them."""

from dataclasses import replace
from typing import Literal

import numpy as np

from beam3r.geometry.frames import beam_axes
from beam3r.geometry.grid import Image, as_vector
from beam3r.machine import Linac, Machine, Nozzle
from beam3r.plan.beams import Beam, Beamlet, ControlPoint
from beam3r.simulation.anatomy import outline

SOURCE_DISTANCE_MM = 1000.0
Fields = Literal["small", "mixed", "large", "widest"]
LARGEST_MM = {"small": 50, "large": 200, "widest": 400}
MIXED_SHARES = {50: 0.3, 115: 0.62, 200: 0.08}  # by the largest size


def draw_beams(ct: Image, machine: Machine, count: int, fields: Fields, rng: np.random.Generator) -> list[Beam]:
    """Beams aimed anywhere in the body, so that some graze it, but away from the ends of the image."""
    inside = np.argwhere(outline(ct.values_zyx)[:, ::3, ::3]) * [1, 3, 3]
    central = inside[abs(inside[:, 0] / ct.grid.shape_zyx[0] - 0.5) < 0.3]
    targets_mm = ct.grid.to_mm(rng.choice(central, count)[:, ::-1] + rng.uniform(-0.5, 0.5, (count, 3))).round(3)
    if isinstance(machine, Nozzle):
        return [_beamlet(machine, target_mm, rng) for target_mm in targets_mm]
    return [_control_point(machine, target_mm, fields, rng) for target_mm in targets_mm]


def displaced(point: ControlPoint, machine: Linac, rng: np.random.Generator) -> ControlPoint:
    """The same aperture on the same place, but perhaps turned, off the axis, and nearer the source or further."""
    tips_mm = np.array([point.left_mm, point.right_mm])
    if rng.random() < 0.5:
        point = replace(point, collimator_deg=_angle_deg(rng))
    pairs, travel_mm = 0, 0
    if rng.random() < 0.35:
        open_pairs = np.flatnonzero(tips_mm[1] > tips_mm[0])
        pairs = rng.integers(-open_pairs[0], machine.leaf_pairs - open_pairs[-1])
        travel_mm = round(rng.uniform(-1, 1) * max(machine.jaw_mm - abs(tips_mm).max(), 0))
    along_mm = rng.uniform(-150, 100) * (rng.random() < 0.3)
    shift_mm = np.array([along_mm, travel_mm, pairs * machine.leaf_width_mm])
    shift_mm[1:] *= 1 + along_mm / point.sad_mm
    left_mm, right_mm = np.roll(tips_mm, pairs, axis=1) + travel_mm
    isocenter_mm = as_vector((point.isocenter_mm - shift_mm @ point.axes).round(3))
    return replace(point, isocenter_mm=isocenter_mm, left_mm=tuple(left_mm), right_mm=tuple(right_mm))


def _angle_deg(rng: np.random.Generator) -> float:
    return float(90 * rng.integers(-2, 2) if rng.random() < 0.12 else rng.integers(-180, 180))


def _beamlet(machine: Nozzle, target_mm: np.ndarray, rng: np.random.Generator) -> Beamlet:
    source_mm = target_mm - SOURCE_DISTANCE_MM * beam_axes(_angle_deg(rng))[0]
    between_rows = rng.uniform(machine.energy_mev[0], machine.energy_mev[-1])
    energy_mev = rng.choice(machine.energy_mev) if rng.random() < 0.75 else between_rows
    return Beamlet(as_vector(source_mm.round(4)), as_vector(target_mm), round(float(energy_mev), 4))


def _control_point(machine: Linac, isocenter_mm: np.ndarray, fields: Fields, rng: np.random.Generator) -> ControlPoint:
    largest_mm = LARGEST_MM.get(fields) or rng.choice(list(MIXED_SHARES), p=list(MIXED_SHARES.values()))
    width_mm, height_mm = rng.uniform([0.1 if largest_mm < LARGEST_MM["large"] else 0.5, 0.4], 1) * largest_mm
    pairs = int(np.clip(round(height_mm / machine.leaf_width_mm), 1, machine.leaf_pairs))
    left, right = _leaf_tips_mm(pairs, width_mm, rng) + rng.uniform(-30, 30)
    first = np.clip((machine.leaf_pairs - pairs) // 2 + rng.integers(-3, 4), 0, machine.leaf_pairs - pairs)
    tips = np.zeros((2, machine.leaf_pairs))
    tips[:, first : first + pairs] = np.rint([left, np.maximum(right, left)])
    tips[1, first + pairs // 2] = max(tips[1, first + pairs // 2], tips[0, first + pairs // 2] + 4)  # never closed
    left_mm, right_mm = (tuple(bank) for bank in tips.tolist())
    return ControlPoint(_angle_deg(rng), as_vector(isocenter_mm), machine.sad_mm, left_mm, right_mm)


def _leaf_tips_mm(pairs: int, width_mm: float, rng: np.random.Generator) -> np.ndarray:
    """A rectangle, or the part of a rounded target that two wandering banks leave open."""
    if rng.random() < 0.15:
        return np.outer([-0.5, 0.5], np.full(pairs, width_mm))
    half_mm = width_mm / 2 * (1 - np.linspace(-0.9, 0.9, pairs) ** 2) ** rng.uniform(0.1, 0.6)
    wander = np.cumsum(rng.standard_t(2, (2, pairs)).clip(-6, 6), axis=1) * rng.uniform(0, 0.12)
    start = rng.uniform([[-1.6], [0.2]], [[-0.2], [1.6]])
    tips_mm = np.sort((start + wander - wander.mean(1, keepdims=True)).clip(-1, 1), axis=0) * half_mm
    return tips_mm + np.array([[-2], [2]]) + rng.choice([0, 5, 5]) * rng.uniform(-1, 1, (2, pairs))
